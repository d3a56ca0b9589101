# Extracted from chapters/contents.toml. Edit there, and run `fla-book extract`.
"""For checks and benchmarks. Operators along the token axis that keep no state."""
