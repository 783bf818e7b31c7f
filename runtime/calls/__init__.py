"""A call of each dense family, checked and resolved."""
