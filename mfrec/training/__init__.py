"""The epoch loop, what it starts from and what it leaves."""
