"""Gibbs draws and Gaussian smoothing."""
