"""Holding entries out, and judging predictions by them."""
