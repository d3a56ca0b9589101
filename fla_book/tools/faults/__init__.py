"""The work of `fla-book faults`, which plants faults in the kernels to see whether the checks catch them."""
