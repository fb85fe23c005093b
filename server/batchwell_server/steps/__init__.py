"""Windows to steps: which rows each step takes, and which rank gets them."""
