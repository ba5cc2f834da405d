"""Cells, numbers and dates as people write them, and the CSV files that hold them."""
