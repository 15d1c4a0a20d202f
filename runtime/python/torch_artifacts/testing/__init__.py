"""Stored cases, and the comparison of results with them."""
