"""Multilayer perceptrons, on rows of features or of embedding tables."""
