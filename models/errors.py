"""The error for a mistake in a model's options or weights."""


class ModelError(ValueError):
    """A user's mistake. The message names the key or file, and the fix."""
