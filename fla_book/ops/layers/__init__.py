# Extracted from chapters/contents.toml. Edit there, and run `fla-book extract`.
"""Layers that any model may use."""
