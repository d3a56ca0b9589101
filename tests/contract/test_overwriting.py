"""A caller may overwrite a result. Where autograd cannot notice, no gradient depends on it."""

import pytest
import torch
from sampling import small_calls
from torch.utils.checkpoint import checkpoint

from fla_book.lab.compare import assert_close
from fla_book.lab.gradients import evaluate, is_floating, outputs_of, random_upstream


def doubled(function, in_place):
    def call(arguments):
        outputs = filter(is_floating, outputs_of(function(**arguments)))
        # The sine saves a tensor, so that checkpointing repeats the steps before it.
        return [(each.mul_(2) if in_place else 2 * each).sin() for each in outputs]

    return lambda **arguments: checkpoint(call, arguments, use_reentrant=False)


def test_results_may_be_overwritten_under_checkpointing(example):
    arguments = next(small_calls(example, dtype=torch.float64))
    if not any(map(is_floating, arguments.values())):
        pytest.skip("no floating input")
    arguments |= dict.fromkeys(arguments.keys() & {"prenorm", "output_final_state", "output_cache"}, True)
    upstream = random_upstream(outputs_of(example.operator(**arguments)))
    expected = evaluate(doubled(example.operator, in_place=False), arguments, upstream)
    for name, actual in evaluate(doubled(example.operator, in_place=True), arguments, upstream).items():
        assert_close(actual, expected[name], name=name)
