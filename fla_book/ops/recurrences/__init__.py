# Extracted from chapters/contents.toml. Edit there, and run `fla-book extract`.
"""The rules that carry a state from token to token."""
