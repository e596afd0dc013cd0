"""Layers that the architectures share, and that a user's own may use."""
