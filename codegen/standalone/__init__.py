"""Packages that import only torch and triton."""
