# Extracted from chapters/*/*.py. Edit there, and run `fla-book extract`.
"""References, kernels and operators, by subject."""
