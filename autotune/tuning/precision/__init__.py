"""Choosing a type for each layer, within an error that the user sets (docs/design/precision.md)."""
