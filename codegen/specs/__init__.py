"""What a user asks for: an op's keys, read and checked, and the sizes that follow from them."""
