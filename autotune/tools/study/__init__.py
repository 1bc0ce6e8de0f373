"""Comparing the algorithms with equal effort, on every layer and on the whole network (docs/how-to/study.md)."""
