# Extracted from chapters/contents.toml. Edit there, and run `fla-book extract`.
"""What operators of more than one subject share."""
