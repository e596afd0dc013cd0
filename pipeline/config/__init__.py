"""The typed recipe: schema, loading, overrides and comparison."""
