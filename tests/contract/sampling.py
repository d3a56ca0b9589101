"""Samples and comparisons that the contract's tests share."""

import contextlib
import inspect
from unittest import mock

import torch
from hypothesis import strategies as st

from fla_book.lab.catalogue import catalogue
from fla_book.lab.checks import DEVICE
from fla_book.lab.examples import Sample
from fla_book.lab.gradients import evaluate, outputs_of, random_upstream
from fla_book.ops.rwkv7 import channel_mixing
from fla_book.ops.rwkv7.decoder import copy_of, fused_step
from fla_book.ops.rwkv7.gemv import by_gemv
from fla_book.ops.rwkv7.language_model import LanguageModel
from fla_book.runtime import accumulator_dtype, host, interpreter, kernel, matmuls

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
SEEDS = range(6)


class Unfilled(Sample):
    """Allocates without writing, so that on a CPU even gigabytes cost nothing."""

    def draw(self, rows, shape):
        return torch.empty(sum(rows), *shape, dtype=self.dtype, device=self.device)

    def adjusted(self, values, function):
        return values


def nothing(*arguments):
    """Stands in for a function. A mock would be slower, and would keep every tensor that it was given."""


@contextlib.contextmanager
def without_matmuls():
    operand_as_it_is = mock.patch.object(channel_mixing, "with_zero_tail", lambda x, cu_seqlens: x)  # not a 4 GB copy
    with mock.patch.object(matmuls, "has_data", nothing), operand_as_it_is:
        yield


def takes_sequences(example):
    return "cu_seqlens" in inspect.signature(example.operator).parameters


def affordable(example, sample):
    """The interpreter pays by the row, and an operator that knows no sequences gains nothing from long ones."""
    if DEVICE.type == "cpu" and example.stepwise:
        sample.lengths = [min(length, 2 + length % 3) for length in sample.lengths]
    elif DEVICE.type == "cpu" and example.chunkwise:
        longest = max(sample.lengths, default=0)  # one sequence of several chunks is enough
        limits = [65 if n == sample.lengths.index(longest) else 17 for n in range(len(sample.lengths))]
        limits = limits if sample.packed else [65] * min(len(limits), 2)
        sample.lengths = [
            min(length, limit + length % 5) for length, limit in zip(sample.lengths, limits, strict=False)
        ]
    elif DEVICE.type == "cpu" and not takes_sequences(example):
        sample.lengths = [min(length, 2 + length % 5) for length in sample.lengths]
    if DEVICE.type == "cpu" and example.chunkwise:
        sample.H = min(sample.H, 1)
    return example.arguments(sample)


def small_calls(example, **options):
    """Arguments for a few small calls: packed and not, with different choices of the operator's options."""
    for seed in SEEDS:
        packed = seed % 2 == 0
        yield affordable(example, Sample([9, 0, 14] if packed else [11, 11], packed, seed=seed, **options))


@st.composite
def samples(draw, smallest=0):
    length = st.integers(smallest, 40) | st.sampled_from([63, 64, 65, 130])
    lengths, packed = draw(st.lists(length, min_size=smallest, max_size=4)), draw(st.booleans())
    H, D = draw(st.sampled_from([(1, 1), (2, 5), (3, 16), (2, 67), (smallest, 4), (2, smallest)]))
    lengths = lengths if packed else lengths[:1] * len(lengths)
    return Sample(lengths, packed, H, D, draw(st.sampled_from(DTYPES)), seed=draw(st.integers(0, 999)))


def unreduced(arguments):
    """The same call, with a loss for each token."""
    return arguments | {"reduction": "none"} if "reduction" in arguments else arguments


def parameter_gradients(example, **sizes):
    """The names of the results that are summed over all sequences."""
    sample = Sample(**sizes | {"lengths": [1]})
    sample.parameter = lambda *shape: Sample.parameter(sample, *shape).to("meta")
    return {f"gradient of {name}" for name, each in example.arguments(sample).items() if getattr(each, "is_meta", 0)}


@contextlib.contextmanager
def without_kernels():
    """Matmuls and interpreted launches do nothing."""
    with mock.patch.object(kernel, "interpret", nothing), without_matmuls():
        yield


def upstream_for(example, arguments):
    """Only the outputs' shapes are needed, so the interpreter is spared unless a shape depends on the data."""
    with contextlib.nullcontext() if example.reads_bounds(arguments) else without_kernels():
        outputs = outputs_of(example.operator(**arguments))
    return random_upstream(outputs)


def forward_and_backward(example, arguments):
    """For tests that look only at the launches: the upstream gradients are not filled in."""
    outputs = outputs_of(example.operator(**arguments))
    return evaluate(
        example.operator, arguments, [torch.empty_like(each) for each in outputs if each.is_floating_point()]
    )


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert actual[name].dtype == expected[name].dtype, name
        assert torch.equal(actual[name], expected[name]), name


@contextlib.contextmanager
def only_last_programs():
    """The interpreter runs just a few programs near the end of each grid, and the first and last steps of their loops.

    The very last program may be a spare slot.
    """

    def last(grid):
        return {(int((grid[0] - 1) * share), grid[1] - 1, grid[2] - 1) for share in (0.995, 0.998, 1)}

    many = mock.patch.object(host, "INTERPRETED_SMS", 2**13)  # or one program would loop over every tile
    ends = mock.patch.object(interpreter, "steps", lambda loop: sorted({*loop[:2], *loop[-2:]}, key=loop.index))
    with mock.patch.object(interpreter, "programs", last), ends, many, without_matmuls():
        yield


def launches_of(example, lengths, kind=Unfilled, **options):
    """The launches of a forward and backward pass, without running them."""
    arguments = example.arguments(kind(lengths, device=torch.device("cpu"), **options))
    with without_kernels(), kernel.recorded_launches() as launches:
        forward_and_backward(example, arguments)
    return launches


def step_of_decoding(H, D, dtype, device=DEVICE, **_):
    """One token through a model with H heads of D. No operator launches these kernels, so no example reaches them."""
    with torch.device(device), torch.no_grad():
        model = LanguageModel(3, H * D, 2, D).to(dtype)
        caches, S = torch.randn(2, 2, H * D, dtype=dtype), torch.randn(2, H, D, D, dtype=accumulator_dtype(dtype))
        state = copy_of([(caches[0], S, caches[1])] * 2)
        fused_step(model, torch.zeros(2, 1, dtype=torch.int64), state, by_gemv)


def launches_of_decoding(**sizes):
    with kernel.recorded_launches() as launches:
        step_of_decoding(**sizes, device="meta")
    return [each for each in launches if each.kernel.fn.__module__.endswith((".gemv", ".fused_step"))]


def every_kernel():
    """The names of those that are launched, as opposed to called by another."""
    names = [each.__name__ for in_chapter in catalogue(kernel.Kernel, layer="ops").values() for each in in_chapter]
    return {name for name in names if name.endswith("_kernel")}
