"""Steps outside the record, predicted from the kept entries when they are first asked for."""
