"""Measure, search, train and select."""
