"""The HTTP server. It uses public members of `Model` only."""
