"""The database of measurements (docs/database.md)."""

from autotune.store.reader import query, read
from autotune.store.writer import Store

__all__ = ["Store", "query", "read"]
