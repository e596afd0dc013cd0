"""The process that checks a recipe, holds the lease, and starts and restarts the workers."""
