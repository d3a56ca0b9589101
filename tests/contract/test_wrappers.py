"""A wrapper makes the very launches of the operator that it wraps, so what holds for those kernels holds for it."""

import pytest
import torch
from sampling import assert_same_bits, small_calls, upstream_for
from torch.utils._pytree import tree_map_only
from wrappers import WRAPPERS

from fla_book.lab.catalogue import everything
from fla_book.lab.examples import Example
from fla_book.lab.gradients import evaluate
from fla_book.runtime import recorded_launches

EXAMPLES = {each.name: each for each in everything(Example)}


def results_and_launches(operator, arguments, upstream):
    with recorded_launches() as launches:
        results = evaluate(operator, arguments, upstream)
    described = [(each.kernel, each.grid, each.args, each.kwargs) for each in launches]
    return results, tree_map_only(torch.Tensor, lambda each: (each.shape, each.stride(), each.dtype), described)


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapper_launches_what_its_target_does(name):
    example, wrapper = EXAMPLES[name], WRAPPERS[name]
    assert wrapper.target.__name__ in EXAMPLES.keys() - WRAPPERS.keys()

    def target(**arguments):
        return wrapper.target(**{wrapper.renames.get(name, name): value for name, value in arguments.items()})

    for arguments in small_calls(example):
        upstream = upstream_for(example, arguments)
        results, launches = results_and_launches(example.operator, arguments, upstream)
        expected_results, expected_launches = results_and_launches(target, arguments, upstream)
        assert launches == expected_launches
        assert_same_bits(results, expected_results)
