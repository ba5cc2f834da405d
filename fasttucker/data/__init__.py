"""Observed entries, and made-up ones."""
