# Extracted from chapters/contents.toml. Edit there, and run `fla-book extract`.
"""For checks and benchmarks. The rules that carry a state from token to token."""
