"""The launches that the offline compilation covers: every variant that the sizes below reach, and a covering set."""

import collections
import dataclasses
import functools
import math
import zlib
from unittest import mock

import torch
import triton
from sampling import Unfilled, launches_of, launches_of_decoding
from torch.utils._pytree import tree_leaves

from fla_book.lab.catalogue import everything
from fla_book.lab.examples import Example
from fla_book.lab.offline import ARCHITECTURES, variant
from fla_book.runtime import host


class SquareHeads(Unfilled):
    """K equal to V, as the tuned tiles need."""

    def choose(self, *options):
        square = self.D, self.D
        return (
            square if any(isinstance(each, tuple) and each == square for each in options) else super().choose(*options)
        )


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
TUNED_SIZES = [
    {"lengths": [512] * 8, "H": 16, "D": D, "dtype": torch.bfloat16, "kind": SquareHeads} for D in (64, 128, 256)
]
# One long sequence with wide heads, which is cut into segments that are joined by matmuls.
CUT_SIZE = {"lengths": [20000], "H": 4, "D": 128, "dtype": torch.bfloat16, "kind": SquareHeads}
DECODING_SIZES = [
    {"H": 12, "D": 64, "dtype": torch.bfloat16},
    {"H": 3, "D": 21, "dtype": torch.float32},
    {"H": 2, "D": 128, "dtype": torch.float64},
]


def share_of_sizes(example):
    """A module's recurrences have the same kernels, which are slow to compile, so they share out the sizes."""
    sizes = list(enumerate(SIZES))
    if example.chunkwise:
        sizes = [each for each in sizes if each[0] in BY_HEAD_SIZE] + list(enumerate(TUNED_SIZES, len(SIZES)))
    if not (example.stepwise or example.chunkwise):
        return sizes
    siblings = [each for each in everything(Example) if each.operator.__module__ == example.operator.__module__]
    if example.name == "chunk_simple_gla":  # without groups it has kernels of its own, which Mamba-2 never reaches
        siblings = [example]
    share = sizes[siblings.index(example) :: len(siblings)]
    if example.chunkwise and example is siblings[0]:
        share.append((len(SIZES) + len(TUNED_SIZES), CUT_SIZE))
    return share


def within_documented_limits(example, sizes, architecture):
    """These GPUs stage float64 matmuls through a small shared memory, which limits the chunked DPLR rule's heads."""
    is_limited = architecture in ("sm89", "sm120") and example.name in ("chunk_rwkv7", "chunk_dplr_delta_rule")
    return sizes | {"D": 64} if is_limited and sizes["dtype"] == torch.float64 else sizes


@functools.lru_cache(maxsize=1)
def variants_by_kernel(architecture):
    """For each kernel's name, one launch of each of its variants."""
    found = collections.defaultdict(dict)
    with mock.patch.object(host, "INTERPRETED_ARCHITECTURE", architecture):
        for example in everything(Example):
            for i, sizes in share_of_sizes(example):
                sizes = within_documented_limits(example, sizes, architecture)
                for packed in [i % 2 == 1] if example.chunkwise else [False, True]:
                    for launch in launches_of(example, **sizes, packed=packed, seed=2 * i + packed):
                        found[launch.kernel.__name__][variant(launch)] = launch
        for sizes in DECODING_SIZES:
            for launch in launches_of_decoding(**sizes):
                found[launch.kernel.__name__][variant(launch)] = launch
    return {name: list(launches.values()) for name, launches in found.items()}


def multiplies_tiles(function):
    """Whether a jit function calls `tl.dot`, itself or through another."""
    used = (function.fn.__globals__.get(name) for name in function.fn.__code__.co_names)
    called = [each for each in used if isinstance(each, triton.JITFunction) and each is not function]
    return "tl.dot(" in function.src or any(map(multiplies_tiles, called))


@dataclasses.dataclass(frozen=True)
class Tiling:
    """What decides the memory that a launch needs, and the instructions for its matmuls."""

    dtype: torch.dtype
    sides: tuple[int, ...]  # the constants C and B…
    rows: int  # C: a chunk's tokens, which are the rows of its matmuls
    stages: int
    warps: int

    @classmethod
    def of(cls, launch):
        arguments = launch.kernel._by_name(launch.args, launch.kwargs)
        constants = {each.name: arguments[each.name] for each in launch.kernel.params if each.is_constexpr}
        sides = [size for name, size in constants.items() if name == "C" or name.startswith("B")]
        first_tensor = next(filter(torch.is_tensor, tree_leaves(arguments)))
        return cls(
            dtype=first_tensor.dtype,
            sides=tuple(size for size in sides if type(size) is int),
            rows=constants.get("C", 0),
            stages=constants.get("STAGES", 1),
            warps=launch.kwargs.get("num_warps", 4),
        )

    @property
    def bulk(self):
        return math.prod(self.sides) * self.stages * self.dtype.itemsize

    @property
    def is_tall(self):
        """Hopper's warp groups and Blackwell's tensor memory take 64 rows and four warps. DPLR stacks two chunks."""
        return 2 * self.rows >= 64 and self.warps % 4 == 0


# The GPUs with the least shared memory, of each maker.
TIGHTEST = ("sm89", "gfx942")
# These all take the same tiles, so they can share out the ones that are far from any limit.
UNTUNED = [each for each in ARCHITECTURES if each != "sm90"]
# These have the matmuls of sm89, and at least its shared memory, so it stands in for them on the largest tiles.
LIKE_SM89 = ("sm80", "sm120")
HAS_FAULTY_ASSEMBLER = triton.__version__.startswith(("3.6.", "3.7."))


def _bulkiest_of_each_width(tilings):
    """From the narrowest dtype to the widest."""
    widths = sorted({each.dtype.itemsize for each in tilings})
    of_width = ([each for each in tilings if each.dtype.itemsize == width] for width in widths)
    return [max(group, key=lambda each: each.bulk) for group in of_width]


def _covering_tilings(tilings, architecture, has_matmuls):
    bulkiest = _bulkiest_of_each_width(tilings)
    chosen = bulkiest if architecture in TIGHTEST else bulkiest[:1]
    if not has_matmuls:
        return chosen
    if architecture in LIKE_SM89:
        chosen = []
    if architecture == "sm90":
        tuned = [each for each in tilings if each.dtype.itemsize == 2 and each.warps % 4 == 0]
        return [*chosen, *tuned, *(each for each in tilings if each.is_tall)]
    if ARCHITECTURES[architecture].tensor_memory_limit:
        chosen += [each for each in tilings if each.is_tall]
    share = [each for each in tilings if UNTUNED[zlib.crc32(repr(each).encode()) % len(UNTUNED)] == architecture]
    return chosen + share


def covering(launches, architecture):
    """The few of one kernel's variants that are the likeliest not to fit, or to be compiled wrongly."""
    by_tiling = collections.defaultdict(list)
    for launch in launches:
        by_tiling[Tiling.of(launch)].append(launch)
    has_matmuls = multiplies_tiles(launches[0].kernel)
    needs_screen = has_matmuls and architecture == "sm90" and HAS_FAULTY_ASSEMBLER
    turn = list(ARCHITECTURES).index(architecture)
    picked = []
    for tiling in dict.fromkeys(_covering_tilings(list(by_tiling), architecture, has_matmuls)):
        alike = by_tiling[tiling]  # they differ in options, such as packed sequences or an initial state
        if needs_screen and tiling.is_tall:
            picked += alike  # the assembler's faults depend on the options too
        else:
            picked.append(alike[turn % len(alike)])  # so that each architecture takes another
    return picked
