"""Dense pools."""
