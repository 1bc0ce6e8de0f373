"""Search spaces, default choices, and the features that the cost model reads."""
