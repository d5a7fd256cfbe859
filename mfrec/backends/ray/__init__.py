"""The Ray backend: each worker keeps a share of the users and their ratings, and the items travel."""
