"""Ratings: reading, ids, splits, blocks and synthetic sets."""
