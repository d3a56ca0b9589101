"""Real kernels give the reference's values, in every dtype and at every size, the same on every run."""

import inspect

import numpy as np
import pytest
import torch
from hypothesis import given
from sampling import (
    DTYPES,
    affordable,
    assert_same_bits,
    parameter_gradients,
    samples,
    small_calls,
    unreduced,
    upstream_for,
)

from fla_book.lab.catalogue import everything
from fla_book.lab.checks import DEVICE
from fla_book.lab.examples import Example, Sample
from fla_book.lab.gradients import evaluate, is_floating
from fla_book.ops import _public
from fla_book.runtime import recorded_launches


def test_every_public_function_is_in_the_suite():
    enrolled = {
        inspect.unwrap(function) for each in everything(Example) for function in (each.operator, each.reference)
    }
    assert {inspect.unwrap(getattr(_public, name)) for name in _public.__all__ if name.islower()} == enrolled


def test_kernels_run_forward_and_backward(example):
    for arguments in small_calls(example):
        with recorded_launches() as forward:
            upstream = upstream_for(example, arguments)
        with recorded_launches() as both:
            evaluate(example.operator, arguments, upstream)
        assert forward
        assert len(both) > len(forward) or not any(map(is_floating, arguments.values()))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes(example, dtype):
    for arguments in small_calls(example, dtype=dtype):
        example.assert_matches_reference(arguments)


@pytest.mark.of_kernels
@given(sample=samples())
def test_any_shape_and_bounds(example, sample):
    example.assert_matches_reference(affordable(example, sample))


@pytest.mark.parametrize(
    ("lengths", "packed", "D"),
    [([], True, 4), ([], False, 4), ([0], True, 4), ([0, 0], False, 4), ([1], False, 1), ([3, 2], True, 0)],
)
def test_smallest_sizes(example, lengths, packed, D):
    for seed in range(4):
        arguments = example.arguments(Sample(lengths, packed, H=1, D=D, seed=seed))
        example.assert_matches_reference(arguments)


def test_autocast(example):
    for arguments in small_calls(example):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            example.assert_matches_reference(arguments)


@pytest.mark.of_kernels
def test_repeats_are_bit_equal(example):
    arguments = affordable(example, Sample([300_000, 7, 50_000] if DEVICE.type == "cuda" else [300, 7], H=4, D=8))
    upstream = upstream_for(example, arguments)
    first = evaluate(example.operator, arguments, upstream)
    for _ in range(3):
        assert_same_bits(evaluate(example.operator, arguments, upstream), first)


class Poisoned(Sample):
    poison = None

    def draw(self, rows, shape):
        values = super().draw(rows, shape)
        values[rows[0] : rows[0] + rows[1]] = self.poison
        return values


@pytest.mark.of_kernels
@pytest.mark.parametrize("lengths", [[9, 5, 0, 70], [10, 10, 10], [1500, 1100, 1300]], ids=str)
def test_sequences_never_affect_each_other(example, lengths):
    both = example.reference, example.operator
    for seed in range(1 if lengths[0] > 1000 else 4):
        sizes = {"lengths": lengths, "packed": len(set(lengths)) > 1, "H": 2, "D": 16, "seed": seed}
        clean, shared = unreduced(affordable(example, Sample(**sizes))), parameter_gradients(example, **sizes)
        upstream = upstream_for(example, clean)
        before, expected = (evaluate(each, clean, upstream) for each in both)
        for poison in (torch.nan, torch.inf):
            sample = Poisoned(**sizes)
            sample.poison = poison
            poisoned = unreduced(affordable(example, sample))
            # The reference shows what belongs to the poisoned sequence. Its upstream gradient is poisoned too.
            outputs = filter(is_floating, evaluate(example.reference, poisoned, None).values())
            bad_upstream = [each.where(out.isfinite(), poison) for each, out in zip(upstream, outputs, strict=True)]
            after, actual = (evaluate(each, poisoned, bad_upstream) for each in both)
            for name in before.keys() - shared:
                elsewhere = before[name] == after[name]
                assert elsewhere.any()
                assert torch.equal(actual[name][elsewhere], expected[name][elsewhere]), f"{name}, with {poison}"


def test_numpy_numbers_as_options(example):
    for arguments in small_calls(example):
        numbers = {name: np.array(value)[()] for name, value in arguments.items() if type(value) in (int, float)}
        assert_same_bits(
            evaluate(example.operator, arguments | numbers, None), evaluate(example.operator, arguments, None)
        )
