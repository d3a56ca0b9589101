"""The work of `fla-book train` and `fla-book generate`."""
