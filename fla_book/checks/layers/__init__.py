# Extracted from chapters/contents.toml. Edit there, and run `fla-book extract`.
"""For checks and benchmarks. Layers that any model may use."""
