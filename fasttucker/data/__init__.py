"""Observed entries, and the files and arrays they come from."""
