"""Cells, numbers and names as people write them."""
