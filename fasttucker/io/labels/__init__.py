"""What the user calls the rows of each mode."""
