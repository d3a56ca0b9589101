# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Cumulative sums over whole sequences
#
# **Needs:** [Cumulative sums within chunks](04_local_cumsum.py).
#
# Some models need the decay since the very start of the sequence, a *global* cumulative sum. As mathematics it is
# nothing new: it is a local sum whose chunk is the whole sequence, and its backward is again the sum in the other
# direction.
#
# As a kernel it is a new problem, because the chunks were where our parallelism came from. This chapter shows how to
# make a recurrence parallel along the sequence. The idea is the heart of this book, and a sum is the simplest place to
# meet it.

# %%
import math
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from fla_book import lab
from fla_book.checks.sequences.local_cumsum import assert_small_suffix_survives
from fla_book.ops.common.memory import slot_and_channels
from fla_book.ops.common.varlen import (
    clear_tail,
    count_sequences,
    count_slots,
    find_chunk,
    join_pieces,
    sequence_bounds,
    split_sequences,
)
from fla_book.ops.sequences.local_cumsum import chunk_local_cumsum, require_sum_options, running_sum, scan_rows
from fla_book.runtime import (
    Call,
    accumulator,
    accumulator_dtype,
    cdiv,
    check_bounds,
    contiguous,
    is_traced,
    jit,
    next_power_of_2,
    operator,
    require_sequences,
)

# %% [markdown]
# ## Reference, and the simplest kernel
#
# The reference sums each sequence whole. We follow fla in calling the argument `s`, but in formulas and kernels the
# input is still $x$.


# %% tags=["api"] module="sequences.global_cumsum"
def chunk_global_cumsum_ref(
    s: Tensor,
    reverse: bool = False,
    cu_seqlens: Tensor | None = None,
    scale: float | None = None,
    *,
    output_dtype: torch.dtype | None = torch.float32,
) -> Tensor:
    """`chunk_global_cumsum` in plain PyTorch."""
    sequences = split_sequences(s, cu_seqlens)
    return join_pieces([running_sum(sequence, reverse, scale, output_dtype) for sequence in sequences], s.shape[1])


# %% [markdown]
# And we already have a correct kernel, since the local sum takes chunks of any size.


# %% tags=["checks"] module="sequences.global_cumsum"
def sum_as_one_chunk(s: Tensor) -> Tensor:
    return chunk_local_cumsum(s, chunk_size=s.shape[1])


# %%
s = lab.randn(2, 100, 3)
lab.assert_close(sum_as_one_chunk(s), chunk_global_cumsum_ref(s))

# %% [markdown]
# ## The problem
#
# That kernel has one program for each sequence and block of up to 128 channels. Call such a pair a *track*. Here are
# three workloads in `float32`, each with its floor and its number of tracks. The last is called scalar because it has a
# single decay for each of its 32 heads.

# %%
gpu = lab.recorded("global_cumsum_long_speed").machine
workloads = {"wide": (8, 4096, 4096), "long": (1, 131072, 256), "scalar": (4, 262144, 32)}
for name, (B, T, M) in workloads.items():
    floor = 2 * 4 * B * T * M / gpu.bytes_per_second
    print(f"{name:>6}: B = {B}, T = {T:>6}, M = {M:>4}, floor {floor * 1e3:.3f} ms, {B * cdiv(M, 128):>3} tracks")

# %% [markdown]
# An H100 or H200 has 132 SMs, and a program runs on just one. The wide workload keeps them all busy. The other two
# leave nearly the whole GPU idle, while two or four programs crawl along their sequences. No tuning of the tile can
# mend that. We need more programs, and the only place left to find them is along $T$.
#
# ## Derivation
#
# Cut each sequence into long chunks of $C$ tokens, which we will call *segments*, and give each to a program. The
# trouble is that a segment needs the carry from all those before it. But look at what that carry is. For a token $t$ in
# segment $c$, split the sum at the segment's start:
#
# $$
# y_t = \underbrace{\sum_{s < cC} x_s}_{\text{carry}_c} + \sum_{cC \le s \le t} x_s .
# $$
#
# The second term is a local sum. The first covers whole segments, so we can group it by segment:
#
# $$
# \text{carry}_c = \sum_{j < c} \text{total}_j ,
# \qquad
# \text{total}_j = \sum_{jC \le s < (j+1)C} x_s .
# $$
#
# A total depends on nothing outside its own segment. So the totals can all be computed at once, and after that every
# segment can work out its carry and scan itself, again all at once. This is called **reduce, then scan**.

# %% tags=["figure"]
lab.draw_boxes(
    "Twelve numbers in three segments: the totals 9 and 22 give the carries 0, 9 and 31",
    {
        heading: [part for c in range(3) for part in (lab.Boxes(row[c], c, width=4 / len(row[c])), lab.GAP)]
        for heading, row in {
            "x, in segments of C = 4": [[3, 1, 4, 1], [5, 9, 2, 6], [5, 3, 5, 8]],
            "First kernel: the total of each segment": [[9], [22], ["not needed"]],
            "Second kernel: add up the earlier totals": [[0], [9], ["9 + 22 = 31"]],
            "and scan, counting on from that carry": [[3, 4, 8, 9], [14, 23, 25, 31], [36, 39, 44, 52]],
        }.items()
    },
)

# %% [markdown]
# Here are both identities on numbers, with five segments of four tokens. For the reversed sum, and so for the backward
# pass, the carry is the sum of the *later* totals.

# %%
x = lab.randn(5, 4, dtype=torch.float64)
totals = x.sum(1)

carries = torch.stack([totals[:c].sum() for c in range(5)])
lab.assert_close((carries[:, None] + x.cumsum(1)).flatten(), x.flatten().cumsum(0))

carries = torch.stack([totals[c + 1 :].sum() for c in range(5)])
lab.assert_close((carries[:, None] + x.flip(1).cumsum(1).flip(1)).flatten(), x.flatten().flip(0).cumsum(0).flip(0))

# %% [markdown]
# ## The cost
#
# The input is now read twice, once for the totals and once for the scan. The totals themselves are tiny. Three passes
# in place of two predict **1.5 times the floor**. That is a bargain when the alternative is an idle GPU, and a plain
# loss when there were tracks enough already. So we will cut the sequence only when we must.
#
# ## The kernels
#
# Both kernels need to add up a range of rows: the first adds rows of $x$, and the second adds rows of the totals. We
# add whole tiles elementwise, and collapse the rows only once, after the loop, since that is the step in which threads
# must talk to each other.


# %% tags=["ops"] module="common.reductions"
@jit
def sum_rows(
    x_ptr: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    m: tl.tensor,
    M: tl.constexpr,
    BT: tl.constexpr,
    ACC: tl.constexpr,
) -> tl.tensor:
    """The sum of channels m over the rows from `start` up to `end`."""
    partial = tl.zeros([BT, m.shape[0]], ACC)
    for done in tl.range(0, end - start, BT, num_stages=3):
        t = start + done + tl.arange(0, BT)
        inside = (t < end)[:, None] & (m < M)[None, :]
        partial += tl.load(x_ptr + t[:, None] * M + m[None, :], mask=inside, other=0).to(ACC)
    return tl.sum(partial, axis=0)


# %% [markdown]
# A segment is a chunk, so `find_chunk` locates it, packed or not, and the totals get one row for each slot. No carry
# includes the total of a sequence's last segment, or of its first when reversed, so that program skips the work. A
# packed sequence that fits in one segment is therefore read only once.


# %% tags=["ops"] module="sequences.global_cumsum"
@jit(do_not_specialize=["N", "T", "C"])
def segment_totals_kernel(
    x_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    cu_seqlens: tl.tensor,
    N: tl.int64,
    T: tl.int64,
    C: tl.int64,
    M: tl.constexpr,
    BT: tl.constexpr,
    BM: tl.constexpr,
    REVERSE: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    slot, m = slot_and_channels(M, BM)
    n, _, start, end = find_chunk(slot, cu_seqlens, N, T, C)
    first, stop = sequence_bounds(cu_seqlens, n, T)
    is_needed = start > first if REVERSE else end < stop
    if is_needed:
        tl.store(totals_ptr + slot * M + m, sum_rows(x_ptr, start, end, m, M, BT, ACC), mask=m < M)


# %% [markdown]
# Why a second kernel, and not a second half of the first? The programs of one launch run in no fixed order, so none can
# count on another's result. But a launch begins only when the one before it has finished.
#
# A sequence's segments lie in consecutive slots. So the $c$ earlier totals are in the $c$ slots just before this one,
# and the later totals are just after it: `stop - end` tokens remain, which make `cdiv(stop - end, C)` segments. With
# the carry in hand, the last chapter's `scan_rows` does the rest. When the sequences are not cut, there are no totals,
# and the carry starts at zero.
#
# We hand the carry over in `float64`. It is added to once for each tile, perhaps thousands of times, and in `float32`
# every one of those additions would round. As it is only one row, the wider type costs next to nothing.


# %% tags=["ops"] module="sequences.global_cumsum"
@jit(do_not_specialize=["N", "T", "C"])
def global_cumsum_kernel(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    cu_seqlens: tl.tensor,
    scale: tl.float64,
    N: tl.int64,
    T: tl.int64,
    C: tl.int64,
    M: tl.constexpr,
    BT: tl.constexpr,
    BM: tl.constexpr,
    REVERSE: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    slot, m = slot_and_channels(M, BM)
    n, c, start, end = find_chunk(slot, cu_seqlens, N, T, C)
    carry = tl.zeros([BM], ACC)
    if totals_ptr is not None:
        if REVERSE:
            _, stop = sequence_bounds(cu_seqlens, n, T)
            carry = sum_rows(totals_ptr, slot + 1, slot + 1 + tl.cdiv(stop - end, C), m, M, BT, ACC)
        else:
            carry = sum_rows(totals_ptr, slot - c, slot, m, M, BT, ACC)
    scan_rows(x_ptr, y_ptr, start, end, m, carry.to(tl.float64), scale, M, BT, REVERSE, ACC)


# %% [markdown]
# ### Choosing the tile and the segment
#
# The aim is about 256 programs, two for each SM. There are three ways to get them, from best to worst.
#
# 1. If blocks of 128 channels give that many tracks, use one warp on a wide tile of 8 KB, as the local sum does.
# 2. If not, use blocks of 32 channels, which makes four times the tracks. With fewer programs at work, each needs more
#    bytes in flight, so it gets four warps and a tall tile, of 16 KB once it is widened to `float32`.
# 3. If that makes fewer than 128 tracks, cut the sequences into segments. (With 128, nearly every SM has a program,
#    which still beats reading the input twice.) A segment has at least eight tiles, since a shorter one would not repay
#    the extra launch.
#
# The host cannot see packed lengths, so it plans for the worst case, a single long sequence. This takes no extra code,
# because a packed batch has $B = 1$.


# %% tags=["ops"] module="sequences.global_cumsum"
PROGRAMS, WIDE_TILE_BYTES, TALL_TILE_BYTES, FEWEST_TILES = 256, 8192, 16384, 8


def plan(B: int, T: int, M: int, itemsize: int) -> tuple[int, int, int, int]:
    """The segment's length C, the tile's BT and BM, and the number of warps."""
    if M >= 128 and B * cdiv(M, 128) >= PROGRAMS:
        return T, WIDE_TILE_BYTES // (128 * itemsize), 128, 1
    BM = min(next_power_of_2(M), 32)
    BT = min(TALL_TILE_BYTES // (BM * max(itemsize, 4)), 512)
    tracks = B * cdiv(M, BM)
    segments = 1 if tracks >= PROGRAMS // 2 else PROGRAMS // tracks
    tiles_in_segment = max(cdiv(cdiv(T, BT), segments), FEWEST_TILES)
    return tiles_in_segment * BT, BT, BM, 4


# %%
for name, (B, T, M) in workloads.items():
    C, BT, BM, warps = plan(B, T, M, itemsize=4)
    print(f"{name:>6}: tile {BT:>3} × {BM:>3}, {B * cdiv(M, BM):>3} tracks × {cdiv(T, C):>2} segments of {C} tokens")

# %% [markdown]
# The plan depends on shapes alone, and every sum is taken in a fixed order, so the same input always gives the same
# bits. The operator returns early if there is nothing to sum, or if `torch.compile` only wants the output's shape. The
# totals are kept in `accumulator_dtype`, which is `ACC` as a PyTorch dtype.


# %% tags=["ops"] module="sequences.global_cumsum"
@operator
def global_cumsum(x: Tensor, cu_seqlens: Tensor | None, reverse: bool, scale: float, dtype: torch.dtype) -> Tensor:
    N, T, M = count_sequences(x, cu_seqlens), x.shape[1], math.prod(x.shape[2:])
    check_bounds(cu_seqlens, total=T)
    y = x.new_empty(x.shape, dtype=dtype)
    if is_traced(x) or x.numel() == 0:
        return y
    x, cu_seqlens, ACC = x.contiguous(), contiguous(cu_seqlens), accumulator(x.dtype, dtype)
    C, BT, BM, warps = plan(x.shape[0], T, M, x.itemsize)
    slots, totals = count_slots(x, cu_seqlens, C), None
    grid, sizes = (slots * cdiv(M, BM),), (N, T, C, M, BT, BM)
    if C < T:
        totals = x.new_empty((slots, M), dtype=accumulator_dtype(x.dtype, dtype))
        segment_totals_kernel[grid](x, totals, cu_seqlens, *sizes, reverse, ACC, num_warps=warps)
    global_cumsum_kernel[grid](x, y, totals, cu_seqlens, scale, *sizes, reverse, ACC, num_warps=warps)
    clear_tail(cu_seqlens, y)
    return y


@global_cumsum.backward(saving=["cu_seqlens"])
def global_cumsum_gradients(call: Call, dy: Tensor) -> dict[str, Tensor]:
    return {"x": global_cumsum(dy, call.cu_seqlens, not call.reverse, call.scale, call.x.dtype)}


# %% [markdown]
# Unlike the local sum, the public function takes `cu_seqlens` before `scale`, as fla's does.


# %% tags=["api"] module="sequences.global_cumsum"
def chunk_global_cumsum(
    s: Tensor,
    reverse: bool = False,
    cu_seqlens: Tensor | None = None,
    scale: float | None = None,
    *,
    output_dtype: torch.dtype | None = torch.float32,
) -> Tensor:
    """The inclusive cumulative sum along T, over each whole sequence.

    Args:
        s: `[B, T, H]` or `[B, T, H, D]`.
        reverse: Sum from the end of each sequence.
        cu_seqlens: The `[N + 1]` bounds of packed sequences. B is then 1.
        scale: A factor for the result.
        output_dtype: The result's dtype, or None for that of `s`.

    Returns:
        A tensor with the shape of `s`.
    """
    require_sequences("s", s, cu_seqlens)
    require_sum_options(reverse, scale, output_dtype)
    return global_cumsum(s, cu_seqlens, reverse, 1.0 if scale is None else float(scale), output_dtype or s.dtype)


# %% [markdown]
# ## Checks
#
# A kernel that picks its method from the shapes can pass a whole suite of small tests without ever running its
# interesting half. So each case states whether it expects the sequences to be cut, and the check confirms that too.
# With 32 channels the shortest segment is 1,024 tokens, and the packed lengths lie on both sides of that.


# %% tags=["checks"] module="sequences.global_cumsum"
@lab.check(
    lab.case(shape=(2, 300, 3), cut=False),
    lab.case(shape=(1, 40, 2, 20), cut=False, lengths=[16, 24, 0, 0], dtype=torch.float16, output_dtype=None),
    lab.case(shape=(2, 3100, 32), cut=True, scale=-0.3),
    lab.case(shape=(1, 2100, 5, 7), cut=True, dtype=torch.bfloat16),
    lab.case(shape=(1, 5200, 32), cut=True, lengths=[1025, 0, 1024, 2128, 1023]),
    lab.full_size(shape=(8, 4096, 32, 128), cut=False),
    lab.full_size(shape=(9, 1001, 31, 125), cut=False, dtype=torch.bfloat16),
    lab.full_size(shape=(1, 32768, 32, 128), cut=False, lengths=[1, 20000, 0, 12767], dtype=torch.bfloat16),
    lab.full_size(shape=(1, 131072, 4, 64), cut=True),
    lab.full_size(shape=(4, 262144, 32), cut=True),
    lab.full_size(shape=(1, 1000003, 1), cut=True, lengths=[3, 900000, 100000]),
)
def global_cumsum_matches_reference(
    shape: tuple[int, ...],
    cut: bool,
    dtype: torch.dtype = torch.float32,
    lengths: list[int] | None = None,
    **options: Any,
) -> None:
    s, cu_seqlens = lab.sequences(shape, dtype, lengths)
    assert (plan(shape[0], shape[1], math.prod(shape[2:]), s.itemsize)[0] < shape[1]) == cut
    for reverse in (False, True):
        lab.assert_matches_reference(
            chunk_global_cumsum, chunk_global_cumsum_ref, s=s, reverse=reverse, cu_seqlens=cu_seqlens, **options
        )


# %% [markdown]
# The gradient check runs through the segments too, and so does the longer case of the test for cancellation, since the
# reversed carry is another place where subtracting from a total would be tempting.


# %% tags=["checks"] module="sequences.global_cumsum"
@lab.check(lab.case(reverse=False), lab.case(reverse=True))
def global_cumsum_passes_gradcheck(reverse: bool) -> None:
    s, cu_seqlens = lab.sequences((1, 700, 17), torch.float64, [600, 100])
    lab.assert_gradcheck(chunk_global_cumsum, s=s, reverse=reverse, scale=0.1, cu_seqlens=cu_seqlens, output_dtype=None)


@lab.check(lab.case(ones=32), lab.case(ones=3000))
def global_cumsum_does_not_cancel(ones: int) -> None:
    assert_small_suffix_survives(lambda s: chunk_global_cumsum(s, reverse=True), ones, channels=32)


@lab.check()
def carry_keeps_small_totals() -> None:
    s = torch.full((1, 1024, 32), 3 / 128, device=lab.DEVICE)
    s[:, 0] = 1e8  # beside which float32 counts in eights, while a tile adds only three
    assert (chunk_global_cumsum(s)[:, -1].double() - s.double().sum(1)).abs().max() <= 9


# %%
lab.run(
    global_cumsum_matches_reference,
    global_cumsum_passes_gradcheck,
    global_cumsum_does_not_cancel,
    carry_keeps_small_totals,
)

# %% [markdown]
# Here is a plausible slip: carrying only the previous segment's total, in place of all the earlier ones. It is exactly
# right for one or two segments, which is why the cases above have three and four.


# %%
def carry_one_segment(s):
    local = s.unflatten(1, (-1, 4)).cumsum(2)
    carries = torch.cat([torch.zeros_like(local[:, :1, -1:]), local[:, :-1, -1:]], dim=1)
    return (carries + local).flatten(1, 2)


lab.assert_matches_reference(carry_one_segment, chunk_global_cumsum_ref, s=lab.randn(1, 8, 3))
with lab.rejected():
    lab.assert_matches_reference(carry_one_segment, chunk_global_cumsum_ref, s=lab.randn(1, 12, 3))

# %% [markdown]
# The example for the contract is much like the local sum's.


# %% tags=["checks"] module="sequences.global_cumsum"
@lab.example(chunk_global_cumsum, chunk_global_cumsum_ref)
def global_cumsum_example(sample: lab.Sample) -> dict[str, Any]:
    return {
        "s": sample.tokens(*sample.choose((sample.H, sample.D), (sample.H * sample.D,))),
        "reverse": sample.choose(False, True),
        "cu_seqlens": sample.cu_seqlens(),
        "scale": sample.choose(None, 0.3),
        "output_dtype": sample.choose(None, torch.promote_types(sample.dtype, torch.float32)),
    }


# %% [markdown]
# ## Performance
#
# We time the three workloads from the start of the chapter. The alternative "one chunk" is the simplest kernel.


# %% tags=["checks"] module="sequences.global_cumsum"
def global_workload(shape: tuple[int, ...], packed: bool) -> lab.Workload:
    s, cu_seqlens = lab.batch(shape, torch.float32, packed)
    return lab.Workload(
        chunk_global_cumsum,
        chunk_global_cumsum_ref,
        {"s": s, "cu_seqlens": cu_seqlens} if packed else {"s": s},
        least_bytes=2 * s.nbytes,
        peers=lab.installed_peer("fla.ops.utils", "chunk_global_cumsum") | lab.torch_peers(lambda s: s.cumsum(1)),
        alternatives={"one chunk": sum_as_one_chunk},
    )


@lab.benchmark(
    "Global sum, long: 1 × T × 4 × 64",
    sizes=[2048, 8192, 32768, 131072, 1310720],
    target=lab.FasterThan(6),
    variants={"packed sequences": {"packed": True}, "an odd length": {"T": 131101}},
)
def global_cumsum_long_speed(T: int = 131072, packed: bool = False) -> lab.Workload:
    return global_workload((1, T, 4, 64), packed)


@lab.benchmark(
    "Global sum, scalar: 4 × T × 32",
    sizes=[4096, 16384, 65536, 262144, 2621440],
    target=lab.FasterThan(6),
    variants={"packed sequences": {"packed": True}, "an odd length": {"T": 262147}},
)
def global_cumsum_scalar_speed(T: int = 262144, packed: bool = False) -> lab.Workload:
    return global_workload((4, T, 32), packed)


@lab.benchmark(
    "Global sum, wide: 8 × T × 32 × 128",
    sizes=[256, 1024, 4096, 16384, 40960],
    target=lab.NearFloor(1.1),
    variants={"packed sequences": {"packed": True}, "an odd length": {"T": 4099}},
)
def global_cumsum_wide_speed(T: int = 4096, packed: bool = False) -> lab.Workload:
    return global_workload((8, T, 32, 128), packed)


# %%
lab.show(global_cumsum_long_speed)
lab.show(global_cumsum_scalar_speed)

# %% [markdown]
# As the sequence grows, our curve climbs to about 60%. We predicted 1.5 times the floor, which would be 67%. The
# shortest sequences stay far from the floor, since their time goes into the launches. The simplest kernel, with one
# program for a whole track, stays near the bottom, because a longer sequence gives it no more programs.
#
# The error column shows a second gain over that kernel. Summing in segments adds numbers of like size, and so rounds
# less than one long chain of additions.

# %%
lab.show(global_cumsum_wide_speed)

# %% [markdown]
# With tracks enough, the plan leaves the sequences whole, and one read and one write bring us near the floor. This is
# now the same work as "one chunk", whose curve is hidden under ours. The chain of additions is long here, and the carry
# in `float64` keeps its error below fla's. Packed sequences cost a little more, since the host must allow for one of
# them being very long, and takes the narrow tile.
#
# ## Takeaways
#
# - Bytes set the floor, but it takes a few hundred busy programs to reach it.
# - To make a recurrence parallel along the sequence, summarise each segment on its own, combine the summaries into
#   carries, and run the segments from those.
# - That costs an extra pass, so choose it from the shapes, and make sure that the checks reach it.
#
# ## Exercises
#
# **1.** Another order is *scan, then add*: a first kernel writes the local sums of each segment to $y$, and a second
# adds the carries to them. How near the floor can that get?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# The first kernel reads $x$ and writes $y$, and the second reads $y$ and writes it again. Four passes make twice the
# floor. With a 16-bit output it would also round twice.
#
# </details>
#
# **2.** Let the recurrence forget, by a factor $a_t$ at each token: $y_t = a_t\, y_{t-1} + x_t$. A segment's total is
# no longer enough to summarise it. Show that a segment turns the carry that enters it into
# $\text{factor} \cdot \text{carry} + \text{total}$, where neither number depends on the carry.
#
# Then write reduce-then-scan for it, token by token. `a`, `x` and `y` are one sequence, `[T, M]`, where $M$ is a power
# of two. The first kernel writes `factors` and `totals`, with a row for every segment, and the second writes `y`. Each
# has a program for each segment, and the last segment is short.


# %%
# The checker of exercise 2. Run it before the cell below.
@lab.exercise(hint="Unroll two tokens. The summaries then follow the same recurrence as the tokens do.")
def forgetting_scan(summary_kernel, scan_kernel):
    def recur(a, x):
        y = x.clone()
        for t in range(1, len(x)):
            y[t] += a[t] * y[t - 1]
        return y

    a, x = (2 + lab.randn(14, 8)).sigmoid(), lab.randn(14, 8)
    factors, totals, y = lab.unwritten(4, 8), lab.unwritten(4, 8), lab.unwritten(14, 8)
    summary_kernel[(4,)](a, x, factors, totals, 14, C=4, M=8)
    lab.assert_close(factors, torch.stack([each.prod(0) for each in a.split(4)]), name="factors")
    lab.assert_close(totals, torch.stack([each[-1] for each in map(recur, a.split(4), x.split(4))]), name="totals")
    scan_kernel[(4,)](a, x, factors, totals, y, 14, C=4, M=8)
    lab.assert_close(y, recur(a, x), name="y")


# %% tags=["exercise"]
@jit
def my_summary_kernel(a_ptr, x_ptr, factors_ptr, totals_ptr, T, C, M: tl.constexpr):
    # Step through this segment's tokens with a running factor and total, each of shape [M]. Store both.
    pass


@jit
def my_scan_kernel(a_ptr, x_ptr, factors_ptr, totals_ptr, y_ptr, T, C, M: tl.constexpr):
    # Combine the earlier segments' summaries into a carry. Then step through this segment's tokens, and store y.
    pass


forgetting_scan.attempt(my_summary_kernel, my_scan_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# Unroll two tokens: $y_1 = a_1 (a_0 \cdot \text{carry} + x_0) + x_1 = a_1 a_0 \cdot \text{carry} + (a_1 x_0 + x_1)$.
# Further tokens keep that form. So "factor" is the product of the segment's $a_t$, and "total" is its last output when
# started from zero. The carries then follow the same recurrence, with one step for each segment. Make the carry a
# matrix, and this is chunked linear attention.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 2, in code
@jit
def summary_kernel(a_ptr, x_ptr, factors_ptr, totals_ptr, T, C, M: tl.constexpr):
    c, m = tl.program_id(0).to(tl.int64), tl.arange(0, M)
    factor, total = tl.full([M], 1, tl.float32), tl.zeros([M], tl.float32)
    for t in range(c * C, tl.minimum(c * C + C, T)):
        a = tl.load(a_ptr + t * M + m)
        factor, total = a * factor, a * total + tl.load(x_ptr + t * M + m)
    tl.store(factors_ptr + c * M + m, factor)
    tl.store(totals_ptr + c * M + m, total)


@jit
def forgetting_scan_kernel(a_ptr, x_ptr, factors_ptr, totals_ptr, y_ptr, T, C, M: tl.constexpr):
    c, m = tl.program_id(0).to(tl.int64), tl.arange(0, M)
    carry = tl.zeros([M], tl.float32)
    for j in range(c):
        carry = tl.load(factors_ptr + j * M + m) * carry + tl.load(totals_ptr + j * M + m)
    for t in range(c * C, tl.minimum(c * C + C, T)):
        carry = tl.load(a_ptr + t * M + m) * carry + tl.load(x_ptr + t * M + m)
        tl.store(y_ptr + t * M + m, carry)


forgetting_scan.verify(summary_kernel, forgetting_scan_kernel)

# %% [markdown]
# ## Sources
#
# - Reduce-then-scan is a standard method for GPU scans. Duane Merrill's
#   [`DeviceScan`](https://github.com/NVIDIA/cub/blob/main/cub/device/device_scan.cuh), in NVIDIA's CUB library, saves
#   the extra pass by *look-back*: programs of one launch publish their totals and wait for each other's. The order of
#   its additions then depends on timing, and we wanted the same bits on every run. It is the code of Merrill and
#   Garland's *Single-pass Parallel Prefix Scan with Decoupled Look-back*.
# - The operator's name and arguments are those of [fla](https://github.com/fla-org/flash-linear-attention), in
#   `fla/ops/utils/cumsum.py`.
