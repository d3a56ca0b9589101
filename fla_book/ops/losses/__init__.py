# Extracted from chapters/contents.toml. Edit there, and run `fla-book extract`.
"""Losses over a vocabulary."""
