"""Where energy figures come from."""
