"""Thresholds and comparisons: a Run in, verdicts out."""
