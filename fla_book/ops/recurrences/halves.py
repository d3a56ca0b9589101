# Extracted from chapters/2_linear_attention/08_gla.py, chapters/2_linear_attention/09_gla_backward.py,
# chapters/2_linear_attention/10_gla_operators.py. Edit there, and run `fla-book extract`.
"""A decay for each feature: its factors within a chunk, found by halves, and its tiles."""

from typing import Any

import torch
from torch import Tensor

from fla_book.ops.common.numerics import as_operand, matmul, operand_dtype
from fla_book.ops.common.varlen import count_sequences
from fla_book.ops.recurrences.states import count_boundaries
from fla_book.ops.recurrences.tiles import Tiles, is_tuned, tile_side
from fla_book.runtime import accumulator, accumulator_dtype, architecture, jit, require_shape
from fla_book.runtime.stand_ins import tl


@jit
def as_summand(g: tl.tensor, DOT: tl.constexpr) -> tl.tensor:
    """Clamped decays, in base 2, and in the dtype in which `fade` sums them."""
    return (g * 1.4426950408889634).to(tl.float16 if DOT == tl.bfloat16 else g.dtype)  # 1 / ln 2


@jit
def beside(x: tl.tensor, result: tl.tensor) -> tl.tensor:
    """`x`, spread over the threads as this result of a matmul is. The choice is folded away after that is settled."""
    return tl.where(tl.arange(0, result.shape[0])[:, None] >= 0, x, result.to(x.dtype))


@jit
def as_matrix(mask: tl.tensor, layout_of: tl.tensor, DOT: tl.constexpr) -> tl.tensor:
    """Zeros and ones, as an operand. `layout_of` is any square result of a matmul."""
    return beside(tl.where(mask, 1.0, 0.0), layout_of).to(DOT)


@jit
def fade(M: tl.tensor, summands: tl.tensor, layout_of: tl.tensor) -> tl.tensor:
    """For each token and feature, the factor over the steps that the token's row of M marks."""
    return tl.exp2(matmul(as_matrix(M, layout_of, summands.dtype), summands, summands.dtype))


@jit
def is_reader(t: tl.tensor, level: tl.tensor) -> tl.tensor:
    return (t >> level) & 1 == 1


@jit
def crosses(t: tl.tensor, r: tl.tensor, level: tl.tensor) -> tl.tensor:
    """M: whether token t's factor at this level crosses step r."""
    within = (1 << level) - 1
    return (t >> level == r >> level) & ((r & within <= t & within) == is_reader(t, level))


@jit
def serves(t: tl.tensor, s: tl.tensor, level: tl.tensor) -> tl.tensor:
    """Whether this level serves the pair, in either order."""
    return (t >> level) ^ 1 == s >> level


@jit
def level_pairs(readers: tl.tensor, writers: tl.tensor, level: tl.tensor, DOT: tl.constexpr) -> tl.tensor:
    """This level's weights, from tiles that hold its factors. Above the diagonal, the roles are swapped."""
    t = tl.arange(0, readers.shape[0])
    return tl.where(serves(t[:, None], t[None, :], level), matmul(readers, writers.T, DOT), 0)


def halves_are_tuned(k: Tensor, v: Tensor) -> bool:
    has_wide_heads = (k.shape[3], v.shape[3]) == (256, 512) and architecture(v) == "sm90"
    return v.dtype == torch.bfloat16 and (is_tuned(k, v) or has_wide_heads)


def halves_chain_tiles(k: Tensor, v: Tensor) -> Tiles:
    BK = tile_side(k.shape[3])
    if halves_are_tuned(k, v):
        return Tiles(64, BK, 64, stages=3 if BK <= 128 else 1, warps=4)
    row_bytes = BK * operand_dtype(v).itemsize
    C = 32 if row_bytes <= 256 else 16
    return Tiles(C, BK, tile_side(v.shape[3], C), stages=2 if row_bytes <= 512 else 1, warps=2)


def halves_constants(k: Tensor, v: Tensor, block: int) -> dict[str, Any]:
    """For a kernel whose programs each take one chunk, and at most `block` features at a time."""
    (_, _, H, _), K, C = v.shape, k.shape[3], halves_chain_tiles(k, v).C
    levels, is_fast = C.bit_length() - 1, halves_are_tuned(k, v)
    sizes = {"GROUP": max(H // max(k.shape[2], 1), 1), "H": H, "K": K, "C": C, "LEVELS": levels}
    if is_fast:
        return sizes | {"BK": block, "UNROLL": levels, "ACC": accumulator(v.dtype), "num_warps": 4}
    return sizes | {"BK": tile_side(K, 32), "UNROLL": 1, "ACC": accumulator(v.dtype), "num_warps": 2}


def allocate_tau(k: Tensor, v: Tensor, cu_seqlens: Tensor | None, C: int) -> Tensor:
    """A row for each boundary and head, however the sequences may be cut into segments."""
    most_segments = count_sequences(v, cu_seqlens) + v.shape[0] * v.shape[1] // C
    shape = count_boundaries(v, most_segments, C), v.shape[2], k.shape[3]
    return v.new_empty(shape, dtype=accumulator_dtype(v.dtype))


@jit
def mirror(pairs: tl.tensor, DOT: tl.constexpr) -> tl.tensor:
    """What lies below the diagonal, on both sides of it, as an operand."""
    t = tl.arange(0, pairs.shape[0])
    below = as_operand(tl.where(t[:, None] > t[None, :], pairs, 0), DOT)
    return below + below.T


@jit
def through_level(mirrored: tl.tensor, x: tl.tensor, F: tl.tensor, level: tl.tensor, DOT: tl.constexpr) -> tl.tensor:
    """The gradient of x, which holds this level's readers and writers."""
    t = tl.arange(0, x.shape[0])
    served = mirrored * as_matrix(serves(t[:, None], t[None, :], level), mirrored, mirrored.dtype)
    return F * matmul(served, F * x, DOT)


@jit
def shares_of_steps(Mt: tl.tensor, shares: tl.tensor, layout_of: tl.tensor, DOT: tl.constexpr) -> tl.tensor:
    """For each step, the sum of the shares of the tokens that its row of Mt marks."""
    return matmul(as_matrix(Mt, layout_of, DOT), shares, DOT)


def halves_backward_constants(k: Tensor, v: Tensor) -> dict[str, Any]:
    V = v.shape[3]
    # At least two blocks: if the loop over them is gone, the assembler of Triton 3.6 breaks the later matmuls.
    return halves_constants(k, v, block=32) | {"V": V, "BV": min(V // 2, 64) if halves_are_tuned(k, v) else 16}


def require_decays(name: str, g: Tensor, k: Tensor, v: Tensor) -> None:
    B, T, H, _ = v.shape
    require_shape(name, g, (B, T, H, k.shape[3]), "a key's width for each token and head of v", v.device)
