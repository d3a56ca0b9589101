# Extracted from chapters/contents.toml. Edit there, and run `fla-book extract`.
"""The WY representation and the UT transform."""
