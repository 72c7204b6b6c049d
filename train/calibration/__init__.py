"""Fitting the probabilities and the thresholds of the classifiers."""
