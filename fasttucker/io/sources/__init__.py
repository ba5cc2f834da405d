"""The kinds of input: tables, dense arrays, labelled arrays and lists of entries."""
