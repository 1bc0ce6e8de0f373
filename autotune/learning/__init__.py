"""Training a cost model on a database's rows, and judging one."""
