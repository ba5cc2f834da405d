"""The fused scores, and the passes that run them over a batch."""
