"""What the commands do, one module each, and the parts that they share."""
