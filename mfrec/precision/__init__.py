"""Row groups and switching policies. Decisions only: plain NumPy, and no knowledge of any backend."""
