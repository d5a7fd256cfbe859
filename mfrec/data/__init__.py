"""Ratings: reading them, holding them, and keeping them on disk."""
