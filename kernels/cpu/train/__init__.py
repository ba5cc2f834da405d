"""Whole training steps: shuffling, losses and Adam."""
