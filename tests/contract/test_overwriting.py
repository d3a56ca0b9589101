"""A caller may overwrite a result. Where autograd cannot notice, no gradient depends on it."""

import pytest
import torch
from sampling import small_calls
from torch.utils.checkpoint import checkpoint

import fla_book
from fla_book.lab.compare import assert_close
from fla_book.lab.gradients import evaluate, is_floating, outputs_of, random_upstream
from fla_book.lab.inputs import randn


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


def test_a_compiled_norms_residual_may_be_overwritten_under_checkpointing():
    compiled = torch.compile(fla_book.dropout_add_layer_norm, fullgraph=True, backend="aot_eager")
    arguments = {"x0": randn(3, 16), "x1": randn(3, 16), "weight": randn(16), "bias": None}
    arguments |= {"dropout_p": 0.0, "epsilon": 1e-5, "prenorm": True}
    upstream = [randn(3, 16), randn(3, 16)]
    expected = evaluate(doubled(fla_book.dropout_add_layer_norm_ref, in_place=False), arguments, upstream)
    for name, actual in evaluate(doubled(compiled, in_place=True), arguments, upstream).items():
        assert_close(actual, expected[name], name=name)
