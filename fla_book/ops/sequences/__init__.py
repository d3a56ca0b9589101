# Extracted from chapters/contents.toml. Edit there, and run `fla-book extract`.
"""Operators along the token axis that keep no state."""
