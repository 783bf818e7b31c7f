"""The ways to run a pass, by family. `registry.py` lists them."""
