"""Evaluation on a random audit sample, and certified confidence thresholds."""
