"""Reviewing the cases of a results directory: reopening them, and storing the decisions."""
