"""The two ways a command ends badly without a traceback."""


class UserError(Exception):
    """A mistake in the recipe or its input. The message names the cause and the fix. Exit 2."""


class RunError(Exception):
    """A run could not go on, through no mistake in the recipe. Exit 1."""
