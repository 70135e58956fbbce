"""Metrics, intervals and thresholds, as pure functions of numbers."""
