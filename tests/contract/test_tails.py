"""`cu_seqlens` may end before T. The tokens after it affect nothing, and their outputs and gradients are zero."""

import dataclasses

import pytest
import torch
from sampling import takes_sequences

from fla_book.lab.catalogue import everything
from fla_book.lab.compare import TOLERANCES, assert_close
from fla_book.lab.examples import Example, Sample
from fla_book.lab.gradients import evaluate, is_floating, outputs_of, poisoned_allocations, random_upstream

for_each_operator = pytest.mark.parametrize(
    "example", list(filter(takes_sequences, everything(Example))), ids=lambda example: example.name
)
ON_A_GPU = {"marks": pytest.mark.gpu}
SIZES = [
    pytest.param({"lengths": [3, 0, 2], "tail": 40, "H": 1}, id="short"),
    pytest.param({"lengths": [], "tail": 70, "H": 1}, id="no sequence"),
    pytest.param({"lengths": [20, 21], "tail": 7, "D": 128, "dtype": torch.bfloat16}, id="tuned", **ON_A_GPU),
    pytest.param({"lengths": [9000], "tail": 5000, "D": 64, "dtype": torch.bfloat16}, id="long", **ON_A_GPU),
]


def with_tail(tensor, axis, length, value):
    shape = *tensor.shape[:axis], length, *tensor.shape[axis + 1 :]
    return torch.cat([tensor, tensor.new_full(shape, value)], axis)


def grown_to(tensor, shape, value):
    """The tensor with a tail, if `shape` is longer along one of its axes."""
    for axis, (size, wanted) in enumerate(zip(tensor.shape, shape, strict=True)):
        tensor = with_tail(tensor, axis, wanted - size, value)
    return tensor


@dataclasses.dataclass
class Padded(Sample):
    tail: int = 0

    def tokens(self, *shape):
        return with_tail(super().tokens(*shape), 1, self.tail, torch.nan)


def arguments_for(example, sample):
    arguments = example.arguments(sample)
    return arguments | {"total": sum(sample.lengths) + sample.tail} if "total" in arguments else arguments


def results_with_nan_in_the_tail(function, arguments, upstream):
    with torch.no_grad():
        outputs = list(filter(is_floating, outputs_of(function(**arguments))))
    upstream = [grown_to(each, output.shape, torch.nan) for each, output in zip(upstream, outputs, strict=True)]
    with poisoned_allocations():
        return evaluate(function, arguments, upstream)


@pytest.mark.parametrize("sizes", SIZES)
@for_each_operator
def test_the_tail_affects_nothing_and_gets_zeros(example, sizes):
    for seed in range(2):
        exact, padded = (arguments_for(example, Padded(**sizes | change, seed=seed)) for change in ({"tail": 0}, {}))
        upstream = random_upstream(outputs_of(example.operator(**exact)))
        expected = evaluate(example.operator, exact, upstream)
        # A longer row can be cut into other segments, and a matmul can be summed in another order.
        tolerance = max(example.roundings, 2) * TOLERANCES[sizes.get("dtype", torch.float32)]
        for name, actual in results_with_nan_in_the_tail(example.operator, padded, upstream).items():
            inside = torch.ones_like(expected[name], dtype=torch.bool)
            inside = grown_to(inside, actual.shape, False)
            assert not actual[~inside].any(), name
            assert_close(actual[inside], expected[name].flatten(), tolerance=tolerance, name=name)


@for_each_operator
def test_the_reference_treats_the_tail_alike(example):
    for seed in range(2):
        example.assert_matches_reference(arguments_for(example, Padded([3, 0, 2], H=1, seed=seed, tail=4)))
        nothing = arguments_for(example, Padded([], H=1, seed=seed, tail=4))
        ours, plain = (evaluate(each, nothing, None) for each in (example.operator, example.reference))
        assert all(map(torch.equal, ours.values(), plain.values()))
