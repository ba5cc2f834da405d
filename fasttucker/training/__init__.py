"""Epochs, losses, optimisers, early stopping and the Gibbs sampler."""
