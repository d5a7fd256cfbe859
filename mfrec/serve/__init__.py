"""The HTTP server. It asks a model through its public members only."""
