"""Predictions against references: the evaluator behind `score`, `benchmark` and `python -m train evaluate`."""
