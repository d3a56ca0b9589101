# Extracted from chapters/contents.toml. Edit there, and run `fla-book extract`.
"""For checks and benchmarks. The diagonal-plus-low-rank rule, of which RWKV-7's is a case."""
