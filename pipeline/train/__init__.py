"""The driver that launches a run, and the workers that train it."""
