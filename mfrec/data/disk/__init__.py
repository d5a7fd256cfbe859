"""Keeping on disk: prepared folders, and tables of results."""
