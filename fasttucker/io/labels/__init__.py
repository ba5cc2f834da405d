"""What the user calls the rows of each mode, and which time steps lie between them."""
