"""Turns a template and a context into a kernel's source. A template is the loop, and calls these modules as hooks."""
