"""One module for each benchmark. Its `run` yields (name, Markdown table)."""
