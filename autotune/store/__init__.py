"""The database of measurements (docs/database.md)."""

from autotune.store.reader import query, read, sweep_plan
from autotune.store.writer import Store

__all__ = ["Store", "query", "read", "sweep_plan"]
