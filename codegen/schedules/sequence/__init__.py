"""Short causal depthwise layers on rows of tokens."""
