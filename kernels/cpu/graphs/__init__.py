"""Neighbour graphs and their propagation."""
