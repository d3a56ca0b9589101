# Extracted from chapters/contents.toml. Edit there, and run `fla-book extract`.
"""For checks and benchmarks. What operators of more than one subject share."""
