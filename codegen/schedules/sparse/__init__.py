"""Convolutions and pools whose rows are found through a table."""
