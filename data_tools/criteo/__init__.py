"""Criteo click logs: a label, 13 counts and 26 hashed categories a row."""
