# Extracted from chapters/contents.toml. Edit there, and run `fla-book extract`.
"""The delta rules of DeltaNet and Gated DeltaNet."""
