"""Cells that lie beyond the reach of the blend: outside the record, in a series with no values, or
where one stands still.

Each is predicted from the kept entries when it is first asked for.
"""
