# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # The DPLR rule, by chunks
#
# **Needs:** [Carrying the delta rule's state](../3_delta_rules/05_delta_chain.py);
# [A DPLR chunk in Triton](04_dplr_tiles.py).
#
# A chunk of the DPLR rule is now a few matmuls. Here we carry a state through the chunks, in a single kernel that is
# right for any decay and fast for bounded ones. The one to beat is the recurrent kernel,
# [`fused_recurrent_rwkv7`](02_dplr_recurrent_backward.py).

# %%
import functools
import math
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP16, FP32
from fla_book.checks.recurrences.dplr.recurrent import rwkv7_inputs
from fla_book.checks.recurrences.linear.forward import DECAYS, assert_outputs_match, with_decays
from fla_book.checks.recurrences.segments import BATCHES, run_forward, whole_or_cut
from fla_book.checks.recurrences.triangular.conditioning import PATTERNS, chunk_of_patterns
from fla_book.ops.common.memory import load, slot_and_channels, store_if_wanted
from fla_book.ops.common.numerics import matmul, quick_exp, round_inverse
from fla_book.ops.common.varlen import sequence_bounds
from fla_book.ops.recurrences.chunks import chunk_rows, load_rows
from fla_book.ops.recurrences.decay import clamp_decay
from fla_book.ops.recurrences.dplr.forward import in_corner, invert_corner, top_left
from fla_book.ops.recurrences.dplr.parts import in_parts, merged, multiply, transposed
from fla_book.ops.recurrences.dplr.recurrent import load_keys, place_at
from fla_book.ops.recurrences.dplr.recurrent_backward import fused_recurrent_rwkv7
from fla_book.ops.recurrences.dplr.reference import fused_recurrent_dplr_delta_rule_ref
from fla_book.ops.recurrences.dplr.stacks import load_stack, scale_queries, stack_index, stack_rows, store_stack
from fla_book.ops.recurrences.dplr.weights import as_summands, causal_pairs, dplr_chunk, mask_layout, pairs_by_halves
from fla_book.ops.recurrences.dplr.weights import stack_factors, total_decay, weights_by_definition
from fla_book.ops.recurrences.dplr.weights import weights_by_one_split
from fla_book.ops.recurrences.driver import Chain, Outputs, run_chunks
from fla_book.ops.recurrences.segments import Plan
from fla_book.ops.recurrences.states import boundary, keep_state, state_tile
from fla_book.ops.recurrences.tiles import Tiles, is_tuned, tile_side
from fla_book.ops.recurrences.triangular.conditioning import REFLECTING, is_ill_conditioned, keeps_its_errors
from fla_book.runtime import jit

# %% [markdown]
# ## Reference
#
# The reference is the recurrence's, under the names of [the two functions that will ship](07_chunk_rwkv7.py).


# %% fold="The two references" tags=["api"] module="recurrences.dplr.reference"
def chunk_dplr_delta_rule_ref(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    gk: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    lower_bound: float | None = None,
    state_v_first: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_dplr_delta_rule` in plain PyTorch, one token at a time. It has no use for the hint."""
    arguments = q, k, v, a, b, gk, scale, initial_state, output_final_state
    return fused_recurrent_dplr_delta_rule_ref(*arguments, cu_seqlens=cu_seqlens, state_v_first=state_v_first)


def chunk_rwkv7_ref(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    scale: float | None = 1.0,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_rwkv7` in plain PyTorch, one token at a time."""
    return chunk_dplr_delta_rule_ref(r, k, v, a, b, w, scale, *args, **kwargs)


# %% [markdown]
# ## The cost
#
# Six tensors come in and one goes out, which makes seven passes. We take $C = 32$, so that a stack has the 64 rows that
# `wgmma` wants. With heads of 64, every matmul is then 64 × 64 × 64. There are five in
# [a chunk's four lines](03_dplr_weights.py#One-chunk,-in-order), one for $W$, and two of half the size for $f$ and $z$.
# Every element of $f$ and $z$ also takes an exponential, and each of the H100's 132 SMs does 16 exponentials in a
# cycle, at up to 1.98 GHz. For 8 × 4,096 tokens with 64 heads:

# %%
machine, chunks = lab.recorded("squared_relu_speed").machine, 8 * 4096 * 64 // 32
print(f"Memory: {7 * chunks * 32 * 64 * 2 / machine.bytes_per_second * 1e3:.2f} ms")
print(f"Matmuls: {7 * chunks * 2 * 64**3 / machine.flops_per_second * 1e3:.2f} ms")
print(f"Exponentials: {2 * chunks * 64**2 / (132 * 16 * 1.98e6):.2f} ms")

# %% [markdown]
# Memory sets the floor. But within a program these things mostly wait for one another, so their times add up, to about
# a millisecond. That is the time to expect, and we have yet to count the inverse.
#
# The delta rule made $W$ and $X$ in a launch of their own, for all the chunks at once. Here that launch would read five
# tensors and write $W$, which is as large as two, and the second launch would read all of those again. With $v$ and $o$
# that is 16 passes in place of seven, even without $X$. So this time one kernel does everything.
#
# ## The kernel
#
# The kernel that ships chooses a way for each chunk, and starts again if a chunk is ill-conditioned.
#
# ### Which way?
#
# One split works if no feature decays too far within the chunk. We call a chunk *bounded* if, for every feature, the
# mean of its decays is at least −1.25. Over 32 tokens the factors then stay within $e^{\pm 20}$, which leaves plenty of
# range for the inputs.
#
# The host cannot know whether a chunk is bounded without waiting for the GPU. So the kernel decides, for each chunk,
# with an `if`. A model may *reset* its state at the start of each document, with a decay of $-\infty$ and $a = 0$. It
# then pays for the slow way only in those chunks.
#
# The `if` is not free, because the compiler must keep room for both branches. A caller who knows a `lower_bound` on the
# decays can say so, and we call that promise a *hint*. If the bound is −1 or above, and so safely within the limit,
# we compile the fast way alone.
#
# What if the hint is false? An overflow might or might not follow, and a plausible wrong answer is the worst outcome.
# So the kernel still looks at each total, and makes $\sqrt\tau$ NaN if it is not bounded.
#
# `Dplr` holds these choices. `saving` is for the next chapter.


# %% tags=["ops"] module="recurrences.dplr.forward"
class Dplr(NamedTuple):
    scale: float
    limit: float
    hinted: bool
    keep_final: bool = False
    saving: bool = False
    segment: int | None = None
    group: str | None = None


def limit_and_hint(lower_bound: float | None) -> tuple[float, bool]:
    limit = -1.25
    return limit, lower_bound is not None and lower_bound >= 0.8 * limit


@jit
def is_bounded(total: tl.tensor, start: tl.tensor, stop: tl.tensor, C: tl.constexpr, LIMIT: tl.constexpr) -> tl.tensor:
    """For each feature. A NaN is not bounded."""
    return total >= LIMIT * tl.minimum(stop - start, C).to(tl.float32)


@jit
def root_if_bounded(total: tl.tensor, bounded: tl.tensor) -> tl.tensor:
    return tl.where(bounded, quick_exp(total / 2), float("nan"))


# %% [markdown]
# ### Ill-conditioned chunks
#
# With $a = -k$, $b = \beta\, k$, no decay and $\beta\, v$ for $v$, this rule is the delta rule. So it needs
# [that rule's two tests](../3_delta_rules/04_conditioning.py). One asks how much a chunk magnifies rounding errors.
# That is its *gain*, the mean of the sums of squares of $X$'s rows. The other asks whether later chunks keep them.
#
# Here we learn the gain only in the middle of a link, where a second branch would slow every chunk. So a program goes
# through all its chunks by matmuls, and only takes notes. If they look bad, it starts again and *takes steps*: it runs
# [the recurrence](01_dplr_recurrent.py), and overwrites all that it stored. That is many times slower. With no decay, a
# test fails only if $\beta$ is above 1.5. A decay lowers that figure, since $a$ reads before the state fades, but
# RWKV-7's rates and decays stay clear.
#
# For the gain, it notes the largest sum of squares that each row of $X$ has had. The mean of those is at least any
# chunk's gain. The second test costs too much for the loop, but it can fail only in 16 bits, and with a rate near 2.
# The corner's spare diagonal then holds $-\beta$ or less, and so does that of `corner * X`. A row's minimum is cheaper
# to find, and no higher, so the loop notes that. Only if it is below −1.95 does `needs_steps` read $a$, $b$ and $w$
# again, and test each chunk. It skips a short last one, unless there is no other. The test wants one decay for each
# key, so we take the mean of its features' totals, weighted by $b^2$. A total below −2 counts as −2, since that feature
# has little more to lose.


# %% tags=["ops"] module="recurrences.dplr.steps"
class Notes(NamedTuple):
    squares: Any
    lowest: Any


@jit
def take_notes(notes: Notes, corner: tl.tensor, X: tl.tensor) -> Notes:
    squares = tl.maximum(notes.squares, tl.sum(X * X, axis=1), propagate_nan=tl.PropagateNan.ALL)
    lowest = tl.min(corner * X, axis=1)  # X's diagonal is 1, and the rows of the product lie in one warp each
    return Notes(squares, tl.minimum(notes.lowest, lowest))


@jit
def needs_steps(
    notes: Notes,
    inputs: tl.tuple,
    first: tl.tensor,
    stop: tl.tensor,
    h: tl.tensor,
    i: tl.tensor,
    H: tl.constexpr,
    K: tl.constexpr,
) -> tl.tensor:
    DOT: tl.constexpr = inputs.v.dtype.element_ty
    C: tl.constexpr = notes.squares.shape[0]
    is_ill = is_ill_conditioned(tl.sum(notes.squares) / C)
    if DOT.primitive_bitwidth == 16 and tl.min(notes.lowest) < -REFLECTING:
        for start in tl.range(first, tl.maximum(stop - C, first) + 1, C, num_stages=1, disable_licm=True):
            rows = chunk_rows(start, stop, h, H, C)
            a, b = load_rows(inputs.a, rows, i, K), load_rows(inputs.b, rows, i, K)
            total = tl.maximum(tl.sum(load_rows(inputs.w, rows, i, K).to(tl.float32), axis=0), -2)
            shares = b.to(tl.float32) * b
            log_tau = tl.sum(shares * total[None, :], axis=1) / tl.sum(shares, axis=1)
            is_ill |= keeps_its_errors(-matmul(a, b.T, DOT), log_tau)
    return is_ill


# %% [markdown]
# Here are the steps. In `REVERSE`, which the next chapter derives, $q$ and $k$ change places, and so do $a$ and $b$.


# %% tags=["ops"] module="recurrences.dplr.steps"
@jit
def dplr_steps(
    St: tl.tensor,
    inputs: tl.tuple,
    outputs: tl.tuple,
    start: tl.tensor,
    end: tl.tensor,
    h: tl.tensor,
    j: tl.tensor,
    scale: tl.tensor,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    REVERSE: tl.constexpr,
) -> tl.tensor:
    """The columns j of a state, transposed, after the tokens from `start` to `end`."""
    ACC: tl.constexpr = St.dtype
    key_ptrs, i = (inputs.q, inputs.k, inputs.a, inputs.b, inputs.w), tl.arange(0, St.shape[1])
    for step in range(end - start):
        place = place_at(step, start, end, h, H, REVERSE)
        q, k, a, b, factor = load_keys(key_ptrs, place, i, K, False, ACC)
        v = load(inputs.v, place * V + j, j < V, ACC)[:, None]
        if REVERSE:
            St += scale.to(ACC) * v * q.T
            u, o = tl.sum(St * b.T, axis=1), tl.sum(St * k.T, axis=1)
            St = St * factor.T + u[:, None] * a.T
        else:
            u = tl.sum(St * a.T, axis=1)
            St = St * factor.T + u[:, None] * b.T + v * k.T
            o = scale.to(ACC) * tl.sum(St * q.T, axis=1)
        store_if_wanted(outputs.o, place * V + j, o, j < V)
        store_if_wanted(outputs.u, place * V + j, u, j < V)
    return St


# %% [markdown]
# ### Through the chunks
#
# As for [the delta rule](../3_delta_rules/05_delta_chain.py), a program holds the transpose of some columns of a state,
# so that each fresh result is the left side of the next matmul. The loop ends with our four lines, transposed. Both
# ways need $f$ and $z$ for the state, so the `if` holds only the pairs. `tl.min(bounded)` asks whether all the
# features are bounded. `round_inverse` [dithers](../3_delta_rules/03_delta_rule.py#Rounding-the-inverse) $X$.
# `FINDS_MAP` is for the next section. `REVERSE`, and the $X$ among the inputs, are for the next chapter.
#
# The backward pass will need $X$, $u$ and the state *before* each chunk. Those states will be a result of our operator,
# so the kernel also fills the boundaries that are left over between the sequences. The backward must know where we took
# steps, too. A sequence's or segment's first entry of $X$ is always 1, so a 0 there can mark that.
#
# There are no registers to spare, so [as in GLA](../2_linear_attention/08_gla.py#All-that-needs-no-state) we pass
# `disable_licm`. `HOIST` turns that off, so that we can measure what it saves.


# %% tags=["ops"] module="recurrences.dplr.forward"
class DplrInputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    a: Tensor
    b: Tensor
    w: Tensor
    X: Tensor | None = None


@jit(do_not_specialize=["given", "T"])
def dplr_chunk_kernel(
    inputs: tl.tuple,
    initial_ptr: tl.tensor,
    outputs: tl.tuple,
    cu_seqlens: tl.tensor,
    scale: tl.float64,
    given: tl.int64,
    T: tl.int64,
    COLUMNS: tl.constexpr,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    C: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    STAGES: tl.constexpr,
    ACC: tl.constexpr,
    REVERSE: tl.constexpr,
    LIMIT: tl.constexpr,
    HINTED: tl.constexpr,
    HOIST: tl.constexpr = False,
) -> None:
    DOT: tl.constexpr = inputs.v.dtype.element_ty
    FINDS_MAP: tl.constexpr = COLUMNS > V
    head, j = slot_and_channels(COLUMNS, BV)
    n, h, i = head // H, head % H, tl.arange(0, BK)
    first, stop = sequence_bounds(cu_seqlens, n, T)
    state, inside = state_tile(head, i, j, K, COLUMNS)
    St = load(initial_ptr, state, inside & (n < given), ACC).T
    chunks, top = tl.cdiv(stop - first, C), stack_index(C)[1]
    notes = Notes(squares=tl.zeros([C], ACC), lowest=tl.zeros([C], ACC))
    layout = mask_layout(C)
    if not REVERSE:
        for spare in range(first // C + chunks, stop // C + 2):
            keep_state(outputs.states, boundary(spare * C, n, h, H, C), St, j, K, V)
    for c in tl.range(0, chunks, num_stages=STAGES, disable_licm=not HOIST):
        start = first + (chunks - 1 - c if REVERSE else c) * C
        rows = stack_rows(start, stop, h, H, C)
        q_hat = load_stack(inputs.a, None if FINDS_MAP and not REVERSE else inputs.q, rows, i, K)
        k_hat = load_stack(inputs.b, None if FINDS_MAP and REVERSE else inputs.k, rows, i, K)
        v, w = load_stack(None, inputs.v, rows, j, V), load_rows(inputs.w, chunk_rows(start, stop, h, H, C), i, K)
        keep_state(outputs.states, boundary(start, n, h, H, C) + REVERSE * H, St, j, K, V)

        if not HINTED:
            w = clamp_decay(w)
        total, summands = total_decay(w, DOT, ACC), as_summands(w, DOT)
        bounded = is_bounded(total, start, stop, C, LIMIT)
        splits_once = True if HINTED else tl.min(bounded) != 0
        root = tl.where(splits_once, root_if_bounded(total, bounded), 1)
        f, z = stack_factors(summands, layout, tl.where(splits_once, 0.5, 0.0))
        fq, zk = in_parts(scale_queries(f * q_hat, scale), DOT), in_parts(z * k_hat, DOT)
        if HINTED or splits_once:
            pairs = multiply(fq, transposed(zk))
        else:  # only the reverse, which makes no inverse, has the registers to unroll
            pairs = scale_queries(pairs_by_halves(q_hat, k_hat, summands, layout, REVERSE and C == 32), scale)
        W = tl.where(causal_pairs(C, SPARE=True), pairs, 0)
        if REVERSE:
            readers, writers, Wt = zk, fq, in_parts(W, DOT)
            Xt = in_parts(load_stack(inputs.X, None, rows, tl.arange(0, 2 * C), C), DOT)
        else:
            readers, writers, Wt = fq, zk, transposed(in_parts(W, DOT))
            corner = top_left(W, DOT)
            inverse = invert_corner(corner, HINTED, DOT)
            notes = take_notes(notes, corner, inverse)
            X = in_corner(round_inverse(inverse, c, DOT))
            store_stack(outputs.X, None, rows, tl.arange(0, 2 * C), C, X)
            Xt = transposed(in_parts(X, DOT))

        vt = in_parts(v.T, DOT)
        ot = multiply(in_parts(root[None, :] * St, DOT, PRECISE=FINDS_MAP), transposed(readers))
        ot = multiply(vt, Wt, onto=ot)
        ut = multiply(in_parts(ot, DOT), Xt)
        ut_parts = in_parts(ut, DOT)
        ot = multiply(ut_parts, Wt, onto=ot)
        store_stack(outputs.u, outputs.o, rows, j, V, tl.where(top[None, :], ut, ot).T)
        St = quick_exp(total)[None, :] * St + root[None, :] * multiply(merged(ut_parts, vt), writers)
    mark = (first * H + h) * C
    if REVERSE:
        starts_again = tl.load(inputs.X + mark, mask=first < stop, other=1) == 0
    else:
        starts_again = needs_steps(notes, inputs, first, stop, h, i, H, K)
    if starts_again:
        tl.debug_barrier()  # so that every warp's first results are stored before any is overwritten
        store_if_wanted(outputs.X, mark, 0, first < stop)
        St = load(initial_ptr, state, inside & (n < given), ACC).T
        for c in range(chunks):
            start = first + (chunks - 1 - c if REVERSE else c) * C
            keep_state(outputs.states, boundary(start, n, h, H, C) + REVERSE * H, St, j, K, V)
            St = dplr_steps(St, inputs, outputs, start, tl.minimum(start + C, stop), h, j, scale, H, K, V, REVERSE)
    if REVERSE:
        keep_state(outputs.states, boundary(first, n, h, H, C), St, j, K, V)
    store_if_wanted(outputs.final, state, St.T, inside)


# %% [markdown]
# ### Launching
#
# Heads of 64 get three stages, or two in reverse and in `float16`, so that the next chunk is on its way from memory.
# Two such programs still fit in an SM's shared memory, and each works while the other waits. With keys of 128, two
# fit only with one stage. All other shapes, keys of 256 among them, take chunks of 16 and at most 32 columns.
# That keeps them clear of `wgmma` and [its faults](../3_delta_rules/07_delta_gradients.py#When-the-compiler-is-wrong),
# however many warps they need for their registers.
#
# The rule is [affine in the state](../2_linear_attention/05_segments.py), with the matrix
# $\operatorname{diag}(e^{w_t}) + b_t\, a_t^\top$ for one token. So a `Chain` is again all that the driver needs. This
# rule erases too. So while it finds a segment's map, $S \mapsto \Phi\, S + \Psi$, the kernel reads its state in two
# parts, [as the delta rule does](../3_delta_rules/05_delta_chain.py#The-kernel). That is `FINDS_MAP`. It then makes no
# outputs, so it does not load $q$. With heads of 64 in `bfloat16` and a hint, one program takes all 128 columns of a
# map, and so makes $W$ and $X$ once for $\Psi$ and $\Phi$ together.


# %% tags=["ops"] module="recurrences.dplr.forward"
def dplr_tiles(k: Tensor, v: Tensor, reverse: bool = False) -> Tiles:
    BK = tile_side(k.shape[3])
    if is_tuned(k, v) and BK <= 128:
        stages = 2 if reverse or v.dtype == torch.float16 else 3
        return Tiles(32, BK, 64, stages=1 if BK == 128 else stages, warps=4)
    row_bytes = BK * v.itemsize
    stages, warps = 2 if row_bytes <= 256 else 1, min(max(row_bytes // 64, 2), 8)
    return Tiles(16, BK, tile_side(v.shape[3], 32), stages, warps)


def dplr_chain(inputs: DplrInputs, options: Dplr, reverse: bool = False) -> Chain:
    constants = {"REVERSE": reverse, "LIMIT": options.limit, "HINTED": options.hinted}
    k, v, map_tiles = inputs.k, inputs.v, None
    tiles = dplr_tiles(k, v, reverse)
    if options.hinted and tiles.C == 32 and k.shape[3] == v.shape[3] == 64 and v.dtype == torch.bfloat16:
        map_tiles = tiles._replace(BV=128, stages=2)
    return Chain(dplr_chunk_kernel, inputs, options.scale, tiles, constants, reverse, map_tiles)


# %% [markdown]
# ## Checks
#
# The inputs are the recurrence's, with decays that range over the features from RWKV-7's strongest to very slow ones.


# %% tags=["checks"] module="recurrences.dplr.forward"
def dplr_inputs(
    shape: tuple[int, ...],
    dtype: torch.dtype = FP32,
    lengths: list[int] | None = None,
    slowest: float = 1e-3,
    **changes: Any,
) -> dict[str, Any]:
    """The arguments of `chunk_rwkv7`, for a shape of B, T, H, K, V."""
    inputs = rwkv7_inputs(shape, dtype, lengths, slowest)
    kk, rate = inputs.pop("kk"), inputs.pop("a")
    return inputs | {"a": -kk, "b": kk * rate} | changes


def dplr_forward(r: Tensor, w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, **others: Any) -> Any:
    """`chunk_rwkv7`, so far without a backward pass. `constants` replaces any of the kernel's, for experiments."""
    options = Dplr(others.get("scale", 1.0), *limit_and_hint(others.get("lower_bound")))
    chain = dplr_chain(DplrInputs(r, k, v, a, b, w), options)
    chain.constants.update(others.get("constants", {}))
    return run_forward(chain, **others)


@lab.check(
    lab.case(shape=(2, 35, 1, 20, 7), scale=0.3),
    lab.case(shape=(1, 70, 1, 64, 128), dtype=BF16, lower_bound=-0.61),
    lab.case(shape=(1, 40, 1, 64, 64), dtype=FP16),
    lab.case(shape=(1, 50, 2, 8, 12), lengths=[0, 16, 1, 33, 0]),
    lab.case(shape=(2, 40, 1, 8, 5), segment=16),
    lab.case(shape=(1, 70, 1, 64, 64), dtype=BF16, lower_bound=-0.61, segment=32),
    lab.case(shape=(1, 70, 1, 12, 4), segment=32, lengths=[0, 3, 65, 0, 2], initial_state=None),
    lab.full_size(shape=(8, 4096, 64, 64, 64), dtype=BF16, lower_bound=-0.61),
    lab.full_size(shape=(1, 32768, 16, 64, 64), dtype=BF16, lower_bound=-0.61),
    lab.full_size(shape=(1, 20000, 2, 64, 64), lengths=[15000, 0, 5000]),
)
def dplr_forward_matches_reference(segment: int | None = None, **options: Any) -> None:
    assert_outputs_match(functools.partial(dplr_forward, segment=segment), chunk_rwkv7_ref, dplr_inputs(**options))


# %% [markdown]
# Then come the strong decays, which are drawn afresh for each feature and step. We add two kinds that test the
# decision: decays right at the limit, and rare resets, which leave some chunks bounded and others not.

# %% tags=["checks"] module="recurrences.dplr.forward"
DPLR_DECAYS = [*DECAYS, (-1.24, -1.25), (*[-0.1] * 200, -math.inf)]


@lab.check(*(lab.case(kind=kind) for kind in range(len(DPLR_DECAYS))))
def dplr_forward_takes_any_decay(kind: int) -> None:
    inputs = with_decays(dplr_inputs((1, 64, 1, 8, 5)), DPLR_DECAYS[kind], "w")
    assert_outputs_match(dplr_forward, chunk_rwkv7_ref, inputs)


# %%
lab.run(dplr_forward_matches_reference, dplr_forward_takes_any_decay)

# %% [markdown]
# Four things hardly show in ordinary outputs: that a cut brings back nothing of a large state that was erased, that a
# short last chunk is judged by its own length, that every boundary gets its state, and that only the heads which need
# steps take them.


# %% tags=["checks"] module="recurrences.dplr.forward"
@lab.check()
def a_cut_keeps_the_erased_out() -> None:
    inputs = dplr_inputs((1, 272, 1, 16, 4), BF16, lower_bound=-0.61)
    a = inputs["a"][:, :1].expand_as(inputs["a"]).contiguous()
    large = 10000 * a[0, 0, 0, :, None].float() * lab.randn(1, 1, 1, 4)
    inputs |= {"r": a, "k": a, "a": a, "b": -a / 8, "w": torch.full_like(a, -0.002), "initial_state": large}
    o, _ = dplr_forward(**inputs, segment=256)
    exact, _ = lab.evaluate_exactly(chunk_rwkv7_ref, inputs, None).values()
    lab.assert_close(o[:, 256:].flatten(), exact[:, 256:].flatten(), dtype=BF16, tolerance=0.02)


@lab.check()
def a_short_chunk_is_judged_by_its_own_length() -> None:
    inputs = dplr_inputs((1, 33, 1, 8, 5), lower_bound=-0.61)
    inputs["w"][0, 32, 0, 3] = -2
    assert dplr_forward(**inputs)[1].isnan().any()


@lab.check()
def every_boundary_is_written() -> None:
    inputs = dplr_inputs((1, 20, 1, 8, 5), lengths=[17, 0, 3])
    chain = dplr_chain(DplrInputs(*(inputs[name] for name in "rkvabw")), Dplr(1.0, -1.25, hinted=False))
    states = torch.full((20 // 16 + 2 * 3, 1, 5, 8), torch.nan, device=lab.DEVICE)
    run_chunks(chain, Plan(inputs["v"], inputs["cu_seqlens"]), initial=None, into=Outputs(states=states))
    assert not states.isnan().any()


@lab.check(lab.case(hinted=True), lab.case(hinted=False))
def only_ill_heads_take_steps(hinted: bool) -> None:
    keys, beta, g = chunk_of_patterns()
    k = torch.nn.functional.normalize(keys, dim=3).repeat_interleave(5, dim=2)
    a, b, w = (-k).to(BF16), (beta[..., None] * k).to(BF16), g[..., None].repeat(1, 1, 1, 64)
    if not hinted:
        w[0, 9, 0] = -20  # too much for the spare diagonal in float16
    chain = dplr_chain(DplrInputs(a, b, a, a, b, w), Dplr(1.0, -1.25, hinted))
    X = a.new_empty(1, 32, 10, chain.tiles.C)
    run_chunks(chain, Plan(a, None), initial=None, into=Outputs(X=X))
    assert (X[0, 0, :, 0] == 0).tolist() == [each.is_ill for each in PATTERNS]


# %%
lab.run(a_cut_keeps_the_erased_out, a_short_chunk_is_judged_by_its_own_length, every_boundary_is_written)
lab.run(only_ill_heads_take_steps)

# %% [markdown]
# Here is a false hint, with one strong decay in the second chunk. The first chunk is right, and the others are NaN.

# %%
inputs = dplr_inputs((1, 48, 1, 8, 5), lower_bound=-0.61)
inputs["w"][0, 20, 0, 3] = -50
o, exact = dplr_forward(**inputs)[0], chunk_rwkv7_ref(**inputs)[0]
lab.assert_close(o[:, :16], exact[:, :16])
assert o[:, 16:].isnan().all()

# %% [markdown]
# The easiest slip in this rule is to let $a$ read *after* the state has faded, as the gated delta rule does. That is
# the same as multiplying $a$ by its token's factor, and the check notices.

# %%
inputs = dplr_inputs((1, 48, 1, 8, 5))
with lab.rejected():
    lab.assert_close(dplr_forward(**inputs | {"a": inputs["a"] * inputs["w"].exp()})[0], chunk_rwkv7_ref(**inputs)[0])

# %% [markdown]
# ## Performance
#
# The alternatives form a ladder. "Token by token" is the recurrence's kernel. "By halves" takes chunks of 16, all the
# slow way, which we force with a limit of +1 that no chunk can meet. Each rung with a plus adds one idea to the rung
# before, and the last step up, to `fla_book`, is the hint. Errors are measured against `dplr_chunk` in `float64`.

# %% tags=["checks"] module="recurrences.dplr.forward"
SPEED_LENGTHS = [256, 1024, 4096, 8192]
SPEED_VARIANTS: Any = {"packed sequences": {"packed": True}, "an odd length": {"T": 4099}}


def rwkv7_speed_inputs(
    B: int, T: int, H: int = 64, K: int = 64, packed: bool = False, dtype: torch.dtype = BF16, **changes: Any
) -> dict[str, Any]:
    shape, lengths = ((1, B * T, H, K, K), lab.mixed_lengths(B * T)) if packed else ((B, T, H, K, K), None)
    inputs = dplr_inputs(shape, dtype, lengths, slowest=1, initial_state=None, output_final_state=False)
    return inputs | {"scale": 1.0, "lower_bound": -0.61} | changes


def rwkv7_by_chunks(r: Tensor, w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, **_: Any) -> Tensor:
    S, outputs = v.new_zeros(k.shape[3], v.shape[3]), []
    pieces = (each.transpose(1, 2).split(32, dim=2) for each in (r, w, k, v, a, b))
    for q_c, w_c, k_c, v_c, a_c, b_c in zip(*pieces, strict=True):
        o_hat, S = dplr_chunk(S, torch.cat([a_c, q_c], 2), torch.cat([b_c, k_c], 2), v_c, w_c, weights_by_one_split)
        outputs.append(o_hat.chunk(2, dim=2)[1])
    return torch.cat(outputs, dim=2).transpose(1, 2)


def dplr_workload(function: Any, inputs: dict[str, Any], backward: bool = False, **others: Any) -> lab.Workload:
    least_bytes = (20 if backward else 7) * inputs["v"].nbytes
    return lab.Workload(function, rwkv7_by_chunks, inputs, least_bytes, backward=backward, **others)


def by_steps(lower_bound: float, **inputs: Any) -> Any:
    return fused_recurrent_rwkv7(**inputs)


@lab.benchmark("The DPLR rule, forward, 8 × T × 64 × 64", sizes=SPEED_LENGTHS)
def dplr_speed(T: int = 4096) -> lab.Workload:
    rungs: dict[str, dict[str, Any]] = {
        "by halves": {"LIMIT": 1.0, "HINTED": False, "HOIST": True, "STAGES": 1, "C": 16, "BV": 32, "num_warps": 2},
        "+ wgmma": {"LIMIT": 1.0, "HINTED": False, "HOIST": True, "STAGES": 1},
        "+ one split": {"HINTED": False, "HOIST": True, "STAGES": 1},
        "+ no hoisting": {"HINTED": False, "STAGES": 1},
        "+ three stages": {"HINTED": False},
    }
    ladder = {name: functools.partial(dplr_forward, constants=constants) for name, constants in rungs.items()}
    return dplr_workload(dplr_forward, rwkv7_speed_inputs(8, T), alternatives={"token by token": by_steps, **ladder})


# %%
lab.show(dplr_speed)

# %% [markdown]
# The top rung, with the hint, lands close to our estimate. The lowest ones are a warning: by halves, chunks are
# *slower* than the recurrence, and `wgmma` only draws level. It takes one split to get ahead, and three smaller steps
# then save two fifths of what is left. The hint is one of those, although both versions take the same branch in every
# chunk here. But without it, all the warps must agree on the decision, and the other branch claims registers too.
#
# With few heads, the driver cuts the sequences. Here the first phase must still make $W$ and $X$, so segments nearly
# triple the work, and their curve levels off at just over a third of the top of the whole sequences' ramp.


# %% tags=["checks"] module="recurrences.dplr.forward"
@lab.benchmark("The DPLR rule, forward, B × 32,768 × 4 × 64", sizes=BATCHES)
def stretch_speed(B: int = 4) -> lab.Workload:
    return dplr_workload(dplr_forward, rwkv7_speed_inputs(B, 32768, H=4), alternatives=whole_or_cut(dplr_forward))


# %%
lab.show(stretch_speed)

# %% [markdown]
# ## Takeaways
#
# - Decide on the GPU, for each chunk, and let a hint remove the decision but never the safety.
# - When a kernel is short of registers, it can be cheaper to compute a thing again than to keep it.
#
# ## Exercises
#
# **1.** A chunk turns $S$ into $\Phi\, S + \Psi$. Write a kernel that finds each chunk's $\Phi$ with two matmuls and no
# stacks. $a$, $b$ and $w$ are `[T, K]`, $X$ is given as `[chunks, C, C]`, and $\Phi$ is `[chunks, K, K]`. There is a
# program for each chunk, and the last is short.


# %%
# The checker of exercise 1. Run it before the cell below.
@lab.exercise(hint="Φ is the next state if S is the identity and v is zero. What is y then, and who writes u?")
def matrix_of_a_chunk(kernel):
    (a, b, w), Phi, eye = lab.randn(3, 41, 32) / 6, lab.unwritten(3, 32, 32), torch.eye(32, device=lab.DEVICE)
    w, X, exact = -w.abs(), eye[:16, :16].repeat(3, 1, 1), eye.repeat(3, 1, 1)
    for c, (a_c, b_c, w_c) in enumerate(torch.stack([a, b, w]).split(16, dim=1)):
        L, W = len(w_c), weights_by_definition(a_c.repeat(2, 1), b_c.repeat(2, 1), w_c)
        X[c, :L, :L] = (eye[:L, :L] - W[:L, :L]).inverse()
        for t in range(L):
            exact[c] = (w_c[t].exp().diag() + b_c[t].outer(a_c[t])) @ exact[c]
    kernel[(3,)](a, b, w, X, Phi, 41, K=32, C=16)
    lab.assert_close(Phi, exact, name="Phi")


# %% tags=["exercise"]
@jit
def my_matrix_kernel(a_ptr, b_ptr, w_ptr, X_ptr, Phi_ptr, T, K: tl.constexpr, C: tl.constexpr):
    # Load the chunk's X, and its a, b and w with zeros past the end. Make f, z and τ with `tl.cumsum` and `tl.sum`.
    # Find u, and then Φ. `matmul(x, y, tl.float32)` multiplies without rounding.
    pass


matrix_of_a_chunk.attempt(my_matrix_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# With $S = I$ and $v = 0$, $y$ is $f_a \odot a$, and only $b$ writes. So
# $\Phi = \operatorname{diag}(\tau) + (z_b \odot b)^\top X\, (f_a \odot a)$. A whole chunk is diagonal plus low rank
# too, with a rank of at most $C$.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 1, in code
@jit
def matrix_kernel(a_ptr, b_ptr, w_ptr, X_ptr, Phi_ptr, T, K: tl.constexpr, C: tl.constexpr):
    c, r, i = tl.program_id(0), tl.arange(0, C), tl.arange(0, K)
    t = c * C + r[:, None]
    a, b = tl.load(a_ptr + t * K + i, mask=t < T, other=0), tl.load(b_ptr + t * K + i, mask=t < T, other=0)
    w, X = tl.load(w_ptr + t * K + i, mask=t < T, other=0), tl.load(X_ptr + t * C + r)
    G, total = tl.cumsum(w, axis=0), tl.sum(w, axis=0)[None, :]
    u = matmul(X, tl.exp(G - w) * a, tl.float32)
    Phi = tl.where(i[:, None] == i, tl.exp(total), 0) + matmul((tl.exp(total - G) * b).T, u, tl.float32)
    tl.store(Phi_ptr + (c * K + i[:, None]) * K + i, Phi)


matrix_of_a_chunk.verify(matrix_kernel)

# %% [markdown]
# ## Sources
#
# - Johan Sokrates Wind's
#   [`wind_rwkv`](https://github.com/johanwind/wind_rwkv/blob/main/wind_rwkv/rwkv7/triton_bighead.py) also takes RWKV-7
#   through its chunks in one Triton kernel.
# - The functions' names and arguments, `lower_bound` among them, are
#   [fla's](https://github.com/fla-org/flash-linear-attention/tree/main/fla/ops/generalized_delta_rule).
