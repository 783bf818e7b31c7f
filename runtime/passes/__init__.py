"""Runs one pass of a call, and records it for autograd."""
