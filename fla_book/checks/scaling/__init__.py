# Extracted from chapters/contents.toml. Edit there, and run `fla-book extract`.
"""For checks and benchmarks. Beyond one call."""
