# Extracted from chapters/2_linear_attention/04_linear_attention.py, chapters/2_linear_attention/05_segments.py,
# chapters/2_linear_attention/09_gla_backward.py. Edit there, and run `fla-book extract`.
"""The one driver of the chunked rules: it runs a rule's chain over whole sequences or segments."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fla_book.ops.recurrences.segments import Plan, compose_segments, cut, is_first_rank, join_segments, join_slices
from fla_book.ops.recurrences.segments import leaving, only_leaving, segment_length
from fla_book.ops.recurrences.states import states_or_none, turned
from fla_book.ops.recurrences.tiles import Tiles
from fla_book.runtime import Call, accumulator_dtype, cdiv, contiguous, gather_ranks, rank_and_count, side_by_side


class Outputs(NamedTuple):
    o: Tensor | None = None
    final: Tensor | None = None
    states: Tensor | None = None  # the state at each boundary between chunks
    u: Tensor | None = None  # for later rules: what each token wrote, where that is not v
    X: Tensor | None = None  # for later rules: the inverse that each chunk needs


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


def launch_chain(chain: Chain, plan: Plan, initial: Tensor | None, into: Outputs) -> None:
    k, v = chain.inputs.k, chain.inputs.v
    columns = v.shape[3] if initial is None else initial.shape[3]
    initial, given = states_or_none(initial, v)
    constants = chain.tiles.constants(k, v) | chain.constants
    grid = (plan.N * v.shape[2] * cdiv(columns, constants["BV"]),)
    chain.kernel[grid](chain.inputs, initial, into, plan.cu_seqlens, chain.scale, given, plan.T, columns, **constants)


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


def plan_chunks(chain: Chain, cu_seqlens: Tensor | None, segment: int | None, group: str | None = None) -> Plan:
    """`segment` is the segments' length, or 0 for whole sequences. None chooses."""
    whole = Plan(chain.inputs.v, contiguous(cu_seqlens), group=group)
    K = chain.inputs.k.shape[3]
    L = segment_length(whole, K, chain.tiles, chain.fewest_segments) if segment is None else segment
    if L % chain.tiles.C:
        raise ValueError(f"segment is {L}; expected a multiple of the chunk length, {chain.tiles.C}")
    return cut(whole, L) if L and whole.N else whole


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


def run_together(plan: Plan, first: Callable[[], object], second: Callable[[], object]) -> None:
    """Two runs of the driver. Segments fill the GPU anyway, and a short chain is not worth a second stream."""
    if plan.cut_from is None and plan.T >= 2048:
        side_by_side(plan.v, first, second)
    else:
        first()
        second()
