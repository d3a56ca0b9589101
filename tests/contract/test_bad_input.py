"""Bad arguments get an error that names them. Bad contents raise on a CPU, and stay in bounds on a GPU."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sampling import SEEDS, forward_and_backward, small_calls

import fla_book
from fla_book.lab.checks import DEVICE
from fla_book.lab.examples import Sample
from fla_book.lab.gradients import as_leaves, is_floating, outputs_of, random_upstream
from fla_book.runtime import contents

CPU = torch.device("cpu")


def with_bounds(example, bounds, **options):
    arguments = example.arguments(Sample([9, 0, 14], H=1 if example.stepwise or example.chunkwise else 2, **options))
    if "cu_seqlens" not in arguments:
        pytest.skip("takes no cu_seqlens")
    return arguments | {"cu_seqlens": torch.tensor(bounds).to(arguments["cu_seqlens"])}


def test_wrong_arguments_are_named(example):
    arguments = next(small_calls(example))
    tensors = [name for name, value in arguments.items() if torch.is_tensor(value)]
    for name, value in arguments.items():
        wrong = ["nonsense", [1.5]]
        if name in tensors:
            wrong.append(value.to(torch.complex64))
        if name in tensors[1:]:
            wrong.append(value.to("meta"))
        if isinstance(value, float):
            wrong.append(10**400)
        if name == "cu_seqlens":
            wrong += [value.float(), value[None], value[:0]]
        for each in wrong:
            with pytest.raises((TypeError, ValueError), match=rf"^{name}\b.* expected"):
                example.operator(**arguments | {name: each})


X, BOUNDS = torch.zeros(1, 6, 2), torch.tensor([0, 2, 6])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fla_book.chunk_local_cumsum(X[0], 4), r"g has shape \[6, 2\]; expected \[B, T, H\] or \[B, T, H, D\]"),
        (lambda: fla_book.chunk_local_cumsum(X, 0), "chunk_size is 0; expected at least 1"),
        (lambda: fla_book.mean_pooling(X, 2**63), "chunk_size is 9223372036854775808; expected at most"),
        (lambda: fla_book.mean_pooling(X.expand(2, 6, 2), 4, BOUNDS), "x has a batch of 2; expected 1"),
        (lambda: fla_book.chunk_global_cumsum(X[:, :5], cu_seqlens=BOUNDS), "cu_seqlens ends at 6; expected at most 5"),
        (lambda: fla_book.chunk_global_cumsum(X, output_dtype=torch.int32), "output_dtype is torch.int32"),
        (lambda: fla_book.pack_sequence(X, BOUNDS), "cu_seqlens has 3 bounds; expected one more than x's 1 rows"),
        (
            lambda: fla_book.pack_sequence(X.view(2, 3, 2), BOUNDS),
            "a sequence of 4 tokens; expected at most the padded 3",
        ),
        (lambda: fla_book.pack_sequence(X.view(2, 6), BOUNDS, total=5), "cu_seqlens ends at 6; expected at most 5"),
        (lambda: fla_book.unpack_sequence(X[0], BOUNDS, desired_shape=(2, 4, 3)), r"expected the tuple \(2, S, 2\)"),
        (lambda: fla_book.unpack_sequence(X[0], BOUNDS, desired_shape=(2, 3, 2)), "a sequence of 4 tokens"),
    ],
)
def test_messages(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(("bounds", "message"), [([0, 9, 8, 23], "falls from 9 to 8"), ([1, 9, 9, 23], "starts at 1")])
def test_bad_bounds_raise_on_a_cpu(example, bounds, message):
    for seed in SEEDS:
        with pytest.raises(ValueError, match=f"cu_seqlens {message}"):
            example.operator(**with_bounds(example, bounds, seed=seed, device=CPU))


@pytest.mark.of_kernels
@given(
    bounds=st.lists(st.integers(-30, 60) | st.sampled_from([-(2**31), 2**31 - 1]), min_size=4, max_size=4),
    seed=st.sampled_from(SEEDS),
)
def test_bad_bounds_stay_in_bounds_when_unchecked(example, bounds, seed):
    """As on a GPU, nothing vets the contents. The interpreter raises IndexError at any stray access."""
    arguments = with_bounds(example, bounds, seed=seed, device=CPU)
    if not example.reads_bounds(arguments):
        with mock.patch.object(contents, "read_lengths") as skipped:
            forward_and_backward(example, arguments)
        assert skipped.called


@pytest.mark.gpu
@pytest.mark.parametrize("seed", SEEDS)
def test_debug_switch_raises_on_a_gpu(example, seed):
    arguments = with_bounds(example, [0, 2**30, -5, 23], seed=seed, device=DEVICE)
    if not example.reads_bounds(arguments):
        forward_and_backward(example, arguments)
        torch.cuda.synchronize()
    fla_book.set_debug(True)
    try:
        with pytest.raises(ValueError, match="cu_seqlens falls"):
            example.operator(**arguments)
    finally:
        fla_book.set_debug(False)


@pytest.mark.of_kernels
@pytest.mark.parametrize("bounds", [[0, 1, 2, 23], [0, 2**30, -5, 23], [-99, 0, 0, 23]], ids=str)
def test_bounds_refilled_behind_autograds_back_stay_in_bounds(example, bounds):
    for seed in SEEDS:
        arguments = as_leaves(with_bounds(example, [0, 7, 14, 23], seed=seed, device=CPU))
        outputs = [each for each in outputs_of(example.operator(**arguments)) if each.requires_grad]
        arguments["cu_seqlens"].data.copy_(torch.tensor(bounds))
        with mock.patch.object(contents, "read_lengths"):
            torch.autograd.backward(outputs, random_upstream(outputs))
        assert all(each.grad is not None for each in arguments.values() if is_floating(each))
