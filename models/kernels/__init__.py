"""Faster ways of doing what plain PyTorch does. Each is checked against it before it is used."""
