"""The manual. Only its generated page has code."""
