"""A trained model as NumPy arrays, whatever trained it, and all that it can do."""
