# Extracted from chapters/*.py. Edit there, and run `fla-book extract`.
"""Checks and benchmarks: one module for each chapter."""

CHAPTERS = [
    "start_here",
    "packed_sequences",
    "finding_chunks",
    "local_cumsum",
    "global_cumsum",
    "mean_pooling",
    "dropout",
    "normalisation",
    "dropout_add_norm",
    "log_sum_exp",
    "cross_entropy",
    "linear_cross_entropy",
    "mixing",
    "keys_and_gates",
    "token_shift",
    "channel_mixing",
    "recurrence",
    "recurrence_backward",
]
