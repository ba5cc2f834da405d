"""Dates: their spellings, their calendars, and the grid that they lie on."""
