"""Cells that lie beyond the reach of the blend: outside the record, or in a series with no values.

Each is predicted from the kept entries when it is first asked for, and judged by its own trials.
"""
