"""File formats, each read and written through its own library."""
