# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # One driver, and long sequences
#
# **Needs:** [The chunked kernel that ships](04_linear_attention.py);
# [Cumulative sums over whole sequences](../1_triton/05_global_cumsum.py).
#
# [Our kernel](04_linear_attention.py) gives each head of each sequence a program or two, which take the chunks in turn.
# An H100 can run up to 264 of those at once, two on each SM. So one sequence with four heads of 128 uses a thirtieth of
# the GPU, however long it is, and that is just the shape of training on long texts.
#
# This chapter cuts a sequence into *segments* that run side by side. The method asks almost nothing of the rule. So we
# write it once, as a *driver* that launches the chain of every chunked rule in the book.

# %%
import functools
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fla_book import lab
from fla_book.checks.recurrences.linear.forward import (
    assert_outputs_match,
    attention_inputs,
    by_chunks,
    linear_chunk,
    speed_inputs,
)
from fla_book.ops.common.memory import load, slot_and_channels, store_if_wanted
from fla_book.ops.common.numerics import matmul
from fla_book.ops.common.varlen import count_sequences, count_slots, find_chunk, sequence_bounds
from fla_book.ops.recurrences.arguments import default_scale
from fla_book.ops.recurrences.driver import Outputs
from fla_book.ops.recurrences.linear.forward import LinearInputs, linear_attn_chunk_kernel, linear_tiles
from fla_book.ops.recurrences.linear.reference import chunk_simple_gla_ref
from fla_book.ops.recurrences.states import allocate_outputs, state_tile, states_or_none, turned
from fla_book.ops.recurrences.tiles import Tiles, tile_side
from fla_book.runtime import (
    Call,
    accumulator,
    accumulator_dtype,
    cdiv,
    contiguous,
    gather_ranks,
    jit,
    next_power_of_2,
    rank_and_count,
    unless_empty,
)

# %% [markdown]
# ## A segment is an affine map
#
# We did this for [cumulative sums](../1_triton/05_global_cumsum.py): sum each segment alone, add up the totals to learn
# where each one starts, and run them all again from there. It worked because one number says all that a segment does to
# the running sum. What is the like of that number for a state? Look at one token:
#
# $$
# S_t = (e^{g_t} I)\, S_{t-1} + k_t\, v_t^\top .
# $$
#
# The state is multiplied by one matrix, and another is added. That is an *affine* map, and one affine map after another
# is affine too:
#
# $$
# \begin{aligned}
# &\Phi_2\, (\Phi_1 S + \Psi_1) + \Psi_2 \\
# &\quad = (\Phi_2\, \Phi_1)\, S + (\Phi_2\, \Psi_1 + \Psi_2) .
# \end{aligned}
# $$
#
# So a segment of any length turns $S$ into $\Phi\, S + \Psi$, where $\Phi$ is $K \times K$ and $\Psi$ is $K \times V$.
# Neither depends on $S$. Here $\Phi$ is only the total decay times $I$. Later rules also erase, and their $\Phi$ is a
# full matrix, so we make no use of that.
#
# We need no new formula for them, since we can find them by experiment. Start from $S = 0$, and the segment ends at
# $\Psi$. Start from $S = I$ with all the values zero, and it ends at $\Phi$. And since the columns of a state never
# meet, the two experiments can be one, on a state with $V + K$ columns:
#
# $$
# \begin{bmatrix} 0 & I \end{bmatrix} \quad \longmapsto \quad \begin{bmatrix} \Psi & \Phi \end{bmatrix},
# $$
#
# where the values are padded with zeros to the same width.

# %%
q, k = lab.randn(2, 12, 4, dtype=torch.float64)
v, S = lab.randn(12, 3, dtype=torch.float64), lab.randn(4, 3, dtype=torch.float64)
g = -lab.randn(12, 1, dtype=torch.float64).sigmoid() / 8

probe = torch.cat([0 * S, torch.eye(4).to(S)], dim=1)
padded_v = torch.cat([v, v.new_zeros(12, 4)], dim=1)
Psi, Phi = linear_chunk(probe, q, k, padded_v, g)[1].split([3, 4], dim=1)
lab.assert_close(Phi @ S + Psi, linear_chunk(S, q, k, v, g)[1])

# %% [markdown]
# That gives three phases. Only the second goes through the sequence in order, and it takes a whole segment at a time.

# %% tags=["figure"]
lab.draw_boxes(
    "Find each segment's map, join the maps to get the state at each start, and run every segment from its start",
    {
        "1. Find the maps, side by side": [lab.Boxes(["Φ, Ψ"] * 4, 0, width=3)],
        "2. Join them, in turn": [box for i in "₀₁₂₃" for box in (lab.Boxes([f"S{i}"], 3), lab.Boxes(["→"], width=2))],
        "3. Make the outputs, side by side": [lab.Boxes([f"o, from S{i}" for i in "₀₁₂₃"], 1, width=3)],
    },
)

# %% [markdown]
# ## The cost
#
# With $K = V$, the first phase has twice the columns of an ordinary run, so it costs up to two runs. The third phase is
# one more. So segments can triple the work, and a sequence in twelve segments takes about 3/12 of the time. They pay
# only if the GPU has room for more than three segments of every sequence at once. The second phase hardly counts, as it
# is one small matmul for each segment.
#
# ## What the driver needs to know
#
# It needs to know *what* to run, and over *which tokens*. A `Chain` says what. Its `kernel` has the parameters of the
# last chapter's, as far as `ACC`, and `constants` gives any others. Its `inputs` are a named tuple of contiguous
# tensors, with a `k` and a `v` among them. `reverse` tells the driver that the kernel goes from the last chunk to the
# first, as it will in [the backward pass](07_linear_attention_backward.py). The kernel is not told, unless by a
# constant.


# %% tags=["ops"] module="recurrences.driver"
class Chain(NamedTuple):
    """A kernel that carries a state through the chunks, with its inputs and its tiles."""

    kernel: Any
    inputs: Any
    scale: float
    tiles: Tiles
    constants: dict[str, Any]
    reverse: bool = False
    map_tiles: Tiles | None = None  # if other tiles suit the first phase better
    fewest_segments: int = 5  # for each sequence, for cutting to pay


# %% [markdown]
# That is all that a rule has to say about itself. Here is linear attention.


# %% tags=["ops"] module="recurrences.linear.forward"
def linear_chain(inputs: LinearInputs, scale: float, reverse: bool = False) -> Chain:
    constants = {"REVERSE": reverse}
    return Chain(linear_attn_chunk_kernel, inputs, scale, linear_tiles(inputs), constants, reverse, fewest_segments=4)


# %% [markdown]
# A `Plan` says which tokens. At its simplest it is the sequences of `v`, whole. If it is made of segments, `cut_from`
# is the plan of the whole sequences, and $L$ is the segments' length. Only the shape of `v` matters. `N`, `T` and
# `slots` are what a kernel needs to [find its tokens](../1_triton/03_finding_chunks.py). Once a batch is cut, it counts
# as one row of $B\, T$ tokens, and `N` counts its segments, the empty ones too. `group` is not a group of heads, but
# one of [devices](#Across-devices), so ignore it for now.


# %% tags=["ops"] module="recurrences.segments"
class Plan(NamedTuple):
    """The runs of tokens that get programs of their own: whole sequences, or segments of at most L tokens."""

    v: Tensor
    cu_seqlens: Tensor | None
    cut_from: "Plan | None" = None
    L: int = 0
    group: str | None = None  # the name of the ranks that hold the other slices of these sequences

    @property
    def alone(self) -> "Plan":
        """For a chain whose initial states already take account of the other ranks."""
        return self if self.group is None else self._replace(group=None)

    @property
    def N(self) -> int:
        return count_sequences(self.v, self.cu_seqlens)

    @property
    def T(self) -> int:
        return self.v.shape[1]

    def slots(self, C: int) -> int:
        return count_slots(self.v, self.cu_seqlens, C)


# %% [markdown]
# One launch is then what we wrote by hand in the last chapter, and `into` says where its outputs go. `COLUMNS` follows
# the initial state, so that the first phase can pass one of $V + K$ columns. The values need no padding, since a load
# beyond their width gives zeros.


# %% tags=["ops"] module="recurrences.driver"
def launch_chain(chain: Chain, plan: Plan, initial: Tensor | None, into: Outputs) -> None:
    k, v = chain.inputs.k, chain.inputs.v
    columns = v.shape[3] if initial is None else initial.shape[3]
    initial, given = states_or_none(initial, v)
    constants = chain.tiles.constants(k, v) | chain.constants
    grid = (plan.N * v.shape[2] * cdiv(columns, constants["BV"]),)
    chain.kernel[grid](chain.inputs, initial, into, plan.cu_seqlens, chain.scale, given, plan.T, columns, **constants)


# %% [markdown]
# ## The three phases
#
# ### Cutting
#
# Our kernel already runs pieces of a row side by side, each from its own state: it calls them packed sequences. So all
# that it needs is finer bounds. A segment is a long chunk, whose length we call $L$, since $C$ is taken. So
# [`find_chunk`](../1_triton/03_finding_chunks.py) says where each one starts, without the host seeing `cu_seqlens`. A
# slot that holds no segment becomes an empty sequence, and one slot more gives the last bound.


# %% tags=["ops"] module="recurrences.segments"
@jit(do_not_specialize=["N", "T", "L"])
def segment_bounds_kernel(bounds_ptr: tl.tensor, cu_seqlens: tl.tensor, N: tl.int64, T: tl.int64, L: tl.int64) -> None:
    slot = tl.program_id(0).to(tl.int64)
    _, _, start, _ = find_chunk(slot, cu_seqlens, N, T, L)
    tl.store(bounds_ptr + slot, start)


def cut(plan: Plan, L: int) -> Plan:
    """The segments, as the packed sequences of one long row. Some may be empty."""
    bounds = plan.v.new_empty(plan.slots(L) + 1, dtype=torch.int64)
    segment_bounds_kernel[(len(bounds),)](bounds, plan.cu_seqlens, plan.N, plan.T, L)
    return Plan(plan.v.flatten(0, 1)[None], bounds, cut_from=plan, L=L, group=plan.group)


# %% [markdown]
# ### Joining
#
# A program takes one column of one state through the segments of its sequence, and writes it down before each. This is
# so little work that we do it in `float32`, and multiply by $\Phi$ with `tl.sum` in place of the tensor cores. With
# `reverse` it begins at the last segment.


# %% tags=["ops"] module="recurrences.segments"
@jit(do_not_specialize=["given", "T", "L", "reverse"])
def join_columns_kernel(
    maps_ptr: tl.tensor,
    initial_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    final_ptr: tl.tensor,
    cu_seqlens: tl.tensor,
    given: tl.int64,
    T: tl.int64,
    L: tl.int64,
    reverse: tl.int64,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BK: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    program, i = tl.program_id(0).to(tl.int64), tl.arange(0, BK)
    head, j = program // V, program % V
    n, h = head // H, head % H
    first, stop = sequence_bounds(cu_seqlens, n, T)
    count = tl.cdiv(stop - first, L)
    first_slot = n * count if cu_seqlens is None else first // L + n
    column = load(initial_ptr, (head * K + i) * V + j, (i < K) & (n < given), ACC)
    for step in range(count):
        at = ((first_slot + tl.where(reverse == 1, count - 1 - step, step)) * H + h) * K + i
        tl.store(starts_ptr + at * V + j, column, mask=i < K)
        Psi = load(maps_ptr, at * (V + K) + j, i < K, ACC)
        Phi = load(maps_ptr + V, at[:, None] * (V + K) + i[None, :], (i[:, None] < K) & (i[None, :] < K), ACC)
        column = tl.sum(Phi * column[None, :], axis=1) + Psi
    store_if_wanted(final_ptr, (head * K + i) * V + j, column, i < K)


# %% [markdown]
# With keys of 128 that kernel takes longer than either of the other phases, since every column reads all of $\Phi$. So
# for keys above 64, a program takes 16 columns and uses a matmul. In `float32`, a whole $\Phi$ would not fit in shared
# memory on every GPU. So it multiplies by a block of $\Phi$'s columns at a time, and reads the matching rows of the
# state back from where it has just written them. At the *barrier*, its warps wait for each other's stores. That wait
# makes it the slower kernel for narrow keys. `St` is the program's columns, transposed.


# %% tags=["ops"] module="recurrences.segments"
@jit(do_not_specialize=["given", "T", "L", "reverse"])
def join_blocks_kernel(
    maps_ptr: tl.tensor,
    initial_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    final_ptr: tl.tensor,
    cu_seqlens: tl.tensor,
    given: tl.int64,
    T: tl.int64,
    L: tl.int64,
    reverse: tl.int64,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BK: tl.constexpr,
    BLOCK: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    head, j = slot_and_channels(V, 16)
    n, h, i = head // H, head % H, tl.arange(0, BK)
    first, stop = sequence_bounds(cu_seqlens, n, T)
    count = tl.cdiv(stop - first, L)
    first_slot = n * count if cu_seqlens is None else first // L + n
    state, inside = state_tile(head, i, j, K, V)
    St = load(initial_ptr, state, inside & (n < given), ACC).T
    for step in range(count):
        segment = (first_slot + tl.where(reverse == 1, count - 1 - step, step)) * H + h
        tl.store(starts_ptr + state_tile(segment, i, j, K, V)[0], St.T, mask=inside)
        tl.debug_barrier()
        St = load(maps_ptr, state_tile(segment, i, j, K, V + K)[0], inside, ACC).T  # Ψ
        for block in tl.static_range((K + BLOCK - 1) // BLOCK):
            m = block * BLOCK + tl.arange(0, BLOCK)
            Phi_at, Phi_inside = state_tile(segment, i, V + m, K, V + K)
            S_at, S_inside = state_tile(segment, m, j, K, V)
            St += matmul(load(starts_ptr, S_at, S_inside, ACC).T, load(maps_ptr, Phi_at, Phi_inside, ACC).T, ACC)
    store_if_wanted(final_ptr, state, St.T, inside)


def join_segments(
    maps: Tensor, plan: Plan, L: int, initial: Tensor | None, final: Tensor | None, reverse: bool
) -> Tensor:
    """The state with which each segment starts. `plan` is that of the whole sequences."""
    segments, H, K, columns = maps.shape
    V = columns - K
    starts = maps.new_zeros(segments, H, K, V)  # an empty segment may keep its start among the states
    initial, given = states_or_none(initial, plan.v)
    arguments = maps, initial, starts, final, plan.cu_seqlens, given, plan.T, L, int(reverse), H, K, V
    if K <= 64:
        join_columns_kernel[(plan.N * H * V,)](*arguments, next_power_of_2(K), accumulator(maps.dtype))
    else:
        join_blocks_kernel[(plan.N * H * cdiv(V, 16),)](*arguments, tile_side(K), 32, accumulator(maps.dtype))
    return starts


# %% [markdown]
# ### Running
#
# `run_chunks` is the driver, through which every chunked rule runs, forwards and backwards. In the first phase, `maps`
# starts as $[\,0 \;\; I\,]$, and the kernel's only output is to write the final state over it. The compiler drops all
# the work that leads to $o$. The two steps that ask for a `group` are [for several devices](#Across-devices).


# %% tags=["ops"] module="recurrences.driver"
def identity_maps(chain: Chain, N: int) -> Tensor:
    k, v = chain.inputs.k, chain.inputs.v
    H, K, V = v.shape[2], k.shape[3], v.shape[3]
    maps = v.new_zeros(N, H, K, V + K, dtype=accumulator_dtype(v.dtype))
    maps.diagonal(V, -2, -1).fill_(1)  # [0 I]
    return maps


def find_maps(chain: Chain, plan: Plan, maps: Tensor) -> Tensor:
    launch_chain(chain._replace(tiles=chain.map_tiles or chain.tiles), plan, maps, Outputs(final=maps))
    return maps


def run_chunks(
    chain: Chain, plan: Plan, *, initial: Tensor | None, into: Outputs, entering: Tensor | None = None
) -> Tensor | None:
    """Carry `initial` through each sequence. The kept states are numbered by the plan's boundaries.

    Returns the states from which the sequences started. With a group, it also copies those to `entering`.
    """
    maps = None if plan.cut_from is None else find_maps(chain, plan, identity_maps(chain, plan.N))
    if plan.group is not None:
        initial = enter_slice(chain, plan, maps, initial)
        if entering is not None:
            entering.copy_(initial)
    if maps is None or plan.cut_from is None:
        launch_chain(chain, plan, initial, into)
    else:
        starts = join_segments(maps, plan.cut_from, plan.L, initial, into.final, chain.reverse)
        launch_chain(chain, plan, starts, into._replace(final=None))
    if plan.group is not None and into.final is not None and not is_first_rank(plan, not chain.reverse):
        into.final[leaving(plan, chain.reverse)] = 0  # those sequences end on another rank
    return initial


# %% [markdown]
# ### Choosing
#
# The host chooses from the shapes alone. It aims at about 256 programs, and leaves the sequences whole unless each can
# have the chain's `fewest_segments`. The usual five leave a margin over the three at which they begin to pay. Linear
# attention asks for only four, since its first phase skips $W$ and costs less.
#
# The sequences must also be long, with an average of 4,096 tokens and 128 chunks, or the extra launches would take
# longer than they save. And keys above 128 are left out, because $\Phi$ grows with their square. A segment has at least
# 256 tokens, and is a whole number of chunks, so that cutting moves no chunk.

# %% tags=["ops"] module="recurrences.segments"
PROGRAMS = 256  # about what an H100 runs at once
SHORTEST = 256  # or joining would take longer than the segments do


def segment_length(plan: Plan, K: int, tiles: Tiles, fewest: int) -> int:
    """Zero if the sequences are better left whole."""
    B, T, H, V = plan.v.shape
    programs = plan.N * H * cdiv(V, tiles.BV)
    has_room = 0 < programs <= PROGRAMS // (fewest if plan.group is None else 4)  # a slice needs its map anyway
    is_long = B * T >= plan.N * max(4096, 128 * tiles.C)
    if not (has_room and is_long and K <= 128):
        return 0
    segments = PROGRAMS // programs * plan.N
    return max(cdiv(B * T, segments * tiles.C) * tiles.C, SHORTEST)


# %% tags=["ops"] module="recurrences.driver"
def plan_chunks(chain: Chain, cu_seqlens: Tensor | None, segment: int | None, group: str | None = None) -> Plan:
    """`segment` is the segments' length, or 0 for whole sequences. None chooses."""
    whole = Plan(chain.inputs.v, contiguous(cu_seqlens), group=group)
    K = chain.inputs.k.shape[3]
    L = segment_length(whole, K, chain.tiles, chain.fewest_segments) if segment is None else segment
    if L % chain.tiles.C:
        raise ValueError(f"segment is {L}; expected a multiple of the chunk length, {chain.tiles.C}")
    return cut(whole, L) if L and whole.N else whole


# %% [markdown]
# ## Checks
#
# Here is the forward pass again, through the driver. We force the segments' length, so that short inputs are cut too.
# The decays are slow, or $\Phi$ would be nearly zero, and an error in it would go unseen. In the packed case, some
# sequences are shorter than a segment, and some slots are empty.


# %% tags=["checks"] module="recurrences.segments"
def run_forward(chain: Chain, segment: int | None = None, **options: Any) -> tuple[Tensor, Tensor | None]:
    """The output and the final state of any chain. It takes the states and bounds of `chunk_simple_gla`."""
    cu_seqlens = options.get("cu_seqlens")
    o, final = allocate_outputs(chain.inputs.k, chain.inputs.v, cu_seqlens, options.get("output_final_state", False))
    into = Outputs(*unless_empty(o, final))
    run_chunks(chain, plan_chunks(chain, cu_seqlens, segment), initial=options.get("initial_state"), into=into)
    return o, into.final


def segmented_forward(q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, **options: Any) -> Any:
    return run_forward(linear_chain(LinearInputs(q, k, v, g), default_scale(None, k.shape[3])), **options)


@lab.check(
    lab.case(shape=(2, 70, 1, 8, 5), segment=32),
    lab.case(shape=(1, 64, 2, 6, 4), segment=32),
    lab.case(shape=(2, 40, 2, 70, 18), segment=16),
    lab.case(shape=(1, 50, 1, 70, 4), segment=16, lengths=[0, 3, 47]),
    lab.case(shape=(1, 20, 1, 70, 4), segment=16, initial_state=None),
    lab.case(shape=(1, 135, 1, 12, 4), segment=64, lengths=[0, 3, 130, 0, 2]),
    lab.full_size(shape=(1, 20000, 2, 64, 64), lengths=[15000, 0, 5000], segment=None),
)
def segments_match_reference(segment: int | None, shape: Any, lengths: Any = None, **changes: Any) -> None:
    function = functools.partial(segmented_forward, segment=segment)
    assert_outputs_match(function, chunk_simple_gla_ref, attention_inputs(shape, lengths=lengths) | changes)


# %%
lab.run(segments_match_reference)

# %% [markdown]
# The segments must end where the sequences do, or the last of them would run on through the tail.


# %% tags=["checks"] module="recurrences.segments"
@lab.check()
def segments_leave_the_tail_out() -> None:
    bounds: Any = cut(Plan(lab.randn(1, 40, 1, 1), lab.bounds_of([20])), 16).cu_seqlens
    assert bounds.tolist() == [0, 16, 20, 20]


# %%
lab.run(segments_leave_the_tail_out)

# %% [markdown]
# It is tempting to add up the segments' $\Psi$, as we added up totals for the cumulative sum. But that forgets that
# each segment fades what came before it.

# %%
with lab.rejected():
    lab.assert_close(S + Psi, linear_chunk(S, q, k, v, g)[1])

# %% [markdown]
# ## Performance
#
# We keep the length at 32,768 and the heads at two, and let the batch grow, so that whole sequences would give from 4
# to 256 programs. The alternatives never cut, and always cut.

# %% tags=["checks"] module="recurrences.segments"
BATCHES = [1, 2, 4, 8, 12, 16, 32, 64]


def whole_or_cut(function: Any) -> dict[str, Any]:
    return {"whole": functools.partial(function, segment=0), "always cut": functools.partial(function, segment=2048)}


@lab.benchmark("Linear attention with a decay, forward, B × 32,768 × 2 × 128", sizes=BATCHES)
def linear_segments_speed(B: int = 4) -> lab.Workload:
    inputs = speed_inputs(32768, packed=False, gated=True, B=B, H=2)
    reference, alternatives = functools.partial(by_chunks, linear_chunk), whole_or_cut(segmented_forward)
    return lab.Workload(segmented_forward, reference, inputs, 4 * inputs["v"].nbytes, alternatives=alternatives)


# %%
lab.show(linear_segments_speed)

# %% [markdown]
# Whole sequences take only a fifth longer with 128 programs than with 4, so their curve is a ramp. Segments fill the
# GPU even at a small batch, but with extra work, so their curve levels off below the ramp's top. One sequence runs four
# to six times as fast, and at that speed it waits for the host. The driver cuts up to $B = 16$, and the two curves
# cross before 32.
#
# ## Across devices
#
# Nothing says that the segments must be on one GPU. If each process of a `group`, called a *rank*, holds a slice of the
# tokens, then its slice is one more segment, and the ranks need only send each other their maps. That takes no new
# kernel, and [has a chapter of its own](../6_models/09_context_parallelism.py), which derives and checks the code
# below. The code is here because it is part of the driver, and you can skip it until then.


# %% fold="Joining the ranks' slices" tags=["ops"] module="recurrences.segments"
def is_first_rank(plan: Plan, reverse: bool) -> bool:
    rank, ranks = rank_and_count(plan.group)
    return rank == (ranks - 1 if reverse else 0)


def leaving(plan: Plan, reverse: bool) -> slice:
    """The sequences that go on to the next rank: every row of a batch, or the last of a packed row."""
    if (plan.cut_from or plan).cu_seqlens is None:
        return slice(None)
    return slice(0, 1) if reverse else slice(-1, None)


def only_leaving(plan: Plan, reverse: bool) -> Plan:
    """The other sequences are emptied. They keep their numbers, since a rule's tables may go by those."""
    bounds = plan.cu_seqlens
    if bounds is None or plan.N == 1:
        return plan
    return plan._replace(cu_seqlens=bounds.clamp(max=bounds[1]) if reverse else bounds.clamp(min=bounds[-2]))


def compose_segments(maps: Tensor, whole: Plan, L: int, before: Tensor, reverse: bool) -> Tensor:
    """For each sequence, the map `before` followed by its segments' maps. A map is joined as a wider state is."""
    K = maps.shape[2]
    Psi, Phi = maps.tensor_split([maps.shape[3] - K], dim=3)
    after = torch.empty_like(before)
    join_segments(torch.cat([Psi, torch.zeros_like(Phi), Phi], dim=3), whole, L, before, after, reverse)
    return after


def join_slices(maps: Tensor, is_packed: bool) -> Tensor:
    """The `[B, H, K, V]` states after the slices whose `[ranks, B, H, K, V + K]` maps these are."""
    ranks, B, H, K, columns = maps.shape
    bounds, states = None, maps.new_empty(B, H, K, columns - K)
    if is_packed:  # start at the last Φ of zeros, which would not erase an earlier sequence's NaN
        numbers, forgets = torch.arange(ranks + 1, device=maps.device), ~maps[..., columns - K :].any((1, 2, 3, 4))
        bounds = torch.stack([(numbers[:-1] * forgets).max(), numbers[-1]])
    as_tokens = Plan(maps.new_empty(B, ranks, 0, 0), bounds)
    join_segments(maps.transpose(0, 1).contiguous().flatten(0, 1), as_tokens, 1, None, states, reverse=False)
    return states


# %% fold="A slice's map, and the states that enter it" tags=["ops"] module="recurrences.driver"
def slice_map(chain: Chain, plan: Plan, maps: Tensor | None, initial: Tensor | None) -> Tensor:
    """From the states that enter this rank's slice to those that leave it. `maps` are its segments', if it has any."""
    whole, V = plan.cut_from or plan, chain.inputs.v.shape[3]
    begins_here = is_first_rank(plan, chain.reverse) or (whole.cu_seqlens is not None and whole.N > 1)
    rows, found = leaving(plan, chain.reverse), identity_maps(chain, whole.N)
    if begins_here and initial is not None:
        found[rows, ..., :V] = initial[rows]
    if maps is None:
        find_maps(chain, only_leaving(plan, chain.reverse), found)
    else:
        found = compose_segments(maps, whole, plan.L, found, chain.reverse)
    if begins_here:
        found[rows, ..., V:] = 0
    return found[rows]


def enter_slice(chain: Chain, plan: Plan, maps: Tensor | None, initial: Tensor | None) -> Tensor:
    """`initial`, with the states that come from the ranks before. A chain reads zeros for any rows that it lacks."""
    whole, group = plan.cut_from or plan, str(plan.group)
    rank, _ = rank_and_count(group)
    slices = gather_ranks(slice_map(chain, plan, maps, initial), group)
    _, B, H, K, columns = slices.shape
    if initial is None:
        states = slices.new_zeros(whole.N if chain.reverse else B, H, K, columns - K)
    else:
        states = initial.to(slices.dtype, copy=True, memory_format=torch.contiguous_format)
    if not is_first_rank(plan, chain.reverse):
        before = slices[rank + 1 :].flip(0) if chain.reverse else slices[:rank]
        states[leaving(plan, not chain.reverse)] = join_slices(before, whole.cu_seqlens is not None)
    return states


def allocate_entering(k: Tensor, v: Tensor, initial: Tensor | None, group: str | None) -> Tensor:
    """Room to keep those for the backward pass. It is empty if there is no group."""
    if group is None:
        return v.new_empty(0)
    rows = v.shape[0] if initial is None else initial.shape[0]
    return v.new_empty(rows, v.shape[2], k.shape[3], v.shape[3], dtype=accumulator_dtype(v.dtype))


def from_entering(call: Call, v_first: bool = False) -> Call:
    """For a backward pass: the call, with the states that entered the slice as its initial ones."""
    return call if call.options.group is None else Call(**vars(call) | {"initial": turned(call.entering, v_first)})


# %% [markdown]
# ## Takeaways
#
# - A recurrence that is linear in its state acts on it as an affine map, over any segment.
# - To find the map, run the recurrence on the identity. The kernel that you have can do that.
# - Parallelism that costs extra work pays only on a GPU that would otherwise be idle.
# - A new rule brings a kernel and a `Chain`. The driver gives it packed sequences, segments and ranks.
#
# ## Exercises
#
# **1.** Our second phase takes the segments in turn. But two maps make one, and it does not matter which neighbours are
# joined first. So all the states can be found by a *scan*, like a cumulative sum with another way to add.
# `tl.associative_scan((a, b), axis, combine)` does that for a pair of tiles of one shape. `combine` is a `jit` function
# that takes the earlier pair and then the later one, and returns their joint pair.
#
# Write the second phase for this part's rule, where $\Phi$ is one number, with no loop. For one sequence of $N$
# segments, `Phi` is `[N, H]` and `Psi` is `[N, H, M]`, where $M = K V$. The initial state is `[H, M]`. Store the state
# *after* each segment in `ends`, which is shaped like `Psi`. The grid is `(H, cdiv(M, BM))`, and `BN` covers $N$.


# %%
# The checker of exercise 1. Run it before the cell below.
@lab.exercise(hint="The earlier map acts first. Row n of the scan is then the map of segments 0 to n together.")
def joined_by_scan(kernel):
    N, H, M = 5, 2, 6
    Phi, Psi, initial, ends = lab.randn(N, H).sigmoid(), lab.randn(N, H, M), lab.randn(H, M), lab.unwritten(N, H, M)
    kernel[(H, cdiv(M, 4))](Phi, Psi, initial, ends, N, H, M, BN=8, BM=4)
    states = [initial]
    for n in range(N):
        states.append(Phi[n, :, None] * states[-1] + Psi[n])
    lab.assert_close(ends, torch.stack(states[1:]), name="ends")


# %% tags=["exercise"]
@jit
def my_combine(Phi_1, Psi_1, Phi_2, Psi_2):
    return Phi_2, Psi_2  # replace this with the map of both


@jit
def my_scan_kernel(Phi_ptr, Psi_ptr, initial_ptr, ends_ptr, N, H, M, BN: tl.constexpr, BM: tl.constexpr):
    # 1. Load Psi as a [BN, BM] tile, and Phi as a column, which `tl.broadcast_to` can widen to match.
    # 2. Scan down the segments.
    # 3. Apply each row's map to the initial state, and store the results.
    pass


joined_by_scan.attempt(my_scan_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# `combine` is the formula at the top of this chapter. With a full matrix for $\Phi$, it would be a matmul of two
# $K \times K$ matrices, which is more work than applying them in turn. So the driver keeps its loop.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 1, in code
@jit
def combine(Phi_1, Psi_1, Phi_2, Psi_2):
    return Phi_2 * Phi_1, Phi_2 * Psi_1 + Psi_2


@jit
def scan_kernel(Phi_ptr, Psi_ptr, initial_ptr, ends_ptr, N, H, M, BN: tl.constexpr, BM: tl.constexpr):
    h, n, m = tl.program_id(0), tl.arange(0, BN)[:, None], tl.program_id(1) * BM + tl.arange(0, BM)[None, :]
    at, inside = (n * H + h) * M + m, (n < N) & (m < M)
    Phi = tl.broadcast_to(load(Phi_ptr, n * H + h, n < N, tl.float32), [BN, BM])
    Phi, Psi = tl.associative_scan((Phi, load(Psi_ptr, at, inside, tl.float32)), 0, combine)
    tl.store(ends_ptr + at, Phi * load(initial_ptr, h * M + m, m < M, tl.float32) + Psi, mask=inside)


joined_by_scan.verify(scan_kernel)

# %% [markdown]
# **2.** Suppose that each segment is on another GPU. How many numbers must each send?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# Only those of its map, $K\, (K + V)$ for each head, however long the segment.
#
# </details>
#
# ## Sources
#
# - Guy Blelloch shows how a scan runs in parallel, in *Prefix Sums and Their Applications*, a
#   [report](http://www.cs.cmu.edu/afs/cs.cmu.edu/project/scandal/public/papers/CMU-CS-90-190.html).
# - Eric Martin and Chris Cundy train linear recurrences with a parallel scan, for long sequences in small batches, in
#   [Parallelizing Linear Recurrent Neural Nets Over Sequence Length](https://arxiv.org/abs/1709.04057).
# - [fla](https://github.com/fla-org/flash-linear-attention) uses the same maps to share a sequence between GPUs, in
#   `fla/ops/cp`.
