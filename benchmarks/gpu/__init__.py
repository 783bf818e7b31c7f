"""`make gpu`: all that only a GPU can tell, most valuable first, into one JSON report."""
