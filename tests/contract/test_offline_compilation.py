"""Every shipped launch configuration compiles for each supported GPU, within its shared memory."""

from unittest import mock

import pytest
import torch
from sampling import every_kernel, launches_of

from fla_book.lab.catalogue import everything
from fla_book.lab.examples import Example
from fla_book.lab.offline import ARCHITECTURES, compile_for, exceeded_limits, known_miscompiles, variant
from fla_book.runtime import host

# Each shape steers the operators to other tiles: wide, long, narrow, unaligned, and the smallest.
SHAPES = [([512] * 8, 32, 128), ([20000], 4, 64), ([20000], 4, 1), ([300] * 2, 5, 101), ([1], 1, 1)]
SIZES = [
    *({"lengths": lengths, "H": H, "D": D, "dtype": torch.bfloat16} for lengths, H, D in SHAPES),
    *({"lengths": lengths, "H": H, "D": D, "dtype": torch.float32} for lengths, H, D in SHAPES[:2]),
    *({"lengths": lengths, "H": H, "D": D, "dtype": torch.float64} for lengths, H, D in SHAPES[:2]),
    {"lengths": [20000], "H": 4, "D": 64, "dtype": torch.float16},
    {"lengths": [64], "H": 128, "D": 128, "dtype": torch.bfloat16},
]
# The chunked kernels' tiles follow only the dtype and the head size. These places in SIZES reach each kind.
BY_HEAD_SIZE = {0, 3, 4, 5, 7, 9}


def share_of_sizes(example):
    """A chapter's recurrences have the same kernels, which are slow to compile, so they share out the sizes."""
    chapter = example.operator.__module__
    siblings = [each for each in everything(Example) if each.operator.__module__ == chapter]
    share = slice(siblings.index(example), None, len(siblings))
    sizes = [(i, each) for i, each in enumerate(SIZES) if i in BY_HEAD_SIZE or not example.chunkwise]
    return sizes[share if example.stepwise or example.chunkwise else slice(None)]


def within_documented_limits(example, sizes, architecture):
    """sm89 stages float64 products through its small shared memory, which limits the chunked DPLR rule's heads."""
    is_limited = architecture == "sm89" and example.operator.__module__.endswith("chunk_rwkv7")
    return sizes | {"D": 64} if is_limited and sizes["dtype"] == torch.float64 else sizes


def distinct_launches(example, architecture="sm90"):
    launches = [
        launch
        for i, sizes in share_of_sizes(example)
        for packed in ([i % 2 == 1] if example.chunkwise else [False, True])
        for launch in launches_of(
            example, **within_documented_limits(example, sizes, architecture), packed=packed, seed=2 * i + packed
        )
    ]
    return list({variant(launch): launch for launch in launches}.values())


@pytest.mark.offline
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_compiles_within_shared_memory(example, architecture):
    with mock.patch.object(host, "INTERPRETED_ARCHITECTURE", architecture):
        launches = distinct_launches(example, architecture)
    for launch in launches:
        compiled = compile_for(launch, architecture)
        assert exceeded_limits(compiled, architecture) == [], launch.kernel
        assert known_miscompiles(compiled) == [], launch.kernel


def test_these_sizes_reach_every_kernel():
    launched = {launch.kernel.__name__ for example in everything(Example) for launch in distinct_launches(example)}
    assert launched == every_kernel()
