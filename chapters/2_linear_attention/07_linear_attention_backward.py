# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # The backward pass that ships
#
# **Needs:** [One driver, and long sequences](05_segments.py); [Back through the chunks](06_backward_form.py).
#
# We have the formula for every gradient, and a fast forward kernel. This chapter makes an operator of them, and then
# checks it and times it. It takes only one new kernel, for the decay's gradient.

# %%
import functools
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP16, FP32, in_pieces
from fla_book.checks.recurrences.linear.forward import (
    DECAYS,
    LENGTHS,
    VARIANTS,
    attention_inputs,
    linear_workload,
    speed_inputs,
    with_decays,
)
from fla_book.ops.common.memory import load
from fla_book.ops.common.numerics import matmul, operand_dtype
from fla_book.ops.common.varlen import clear_tail, find_chunk
from fla_book.ops.recurrences.arguments import default_scale
from fla_book.ops.recurrences.chunks import Rows, chunk_rows, load_rows, store_rows, store_scalars
from fla_book.ops.recurrences.decay import chunk_factors
from fla_book.ops.recurrences.driver import Outputs, allocate_entering, from_entering, plan_chunks, run_chunks
from fla_book.ops.recurrences.linear.forward import LinearInputs, linear_chain
from fla_book.ops.recurrences.linear.reference import chunk_simple_gla_ref
from fla_book.ops.recurrences.states import allocate_outputs, boundary, state_tile
from fla_book.ops.recurrences.tiles import Tiles, chunk_length, is_tuned, tile_side
from fla_book.runtime import (
    Call,
    allocate_gradients,
    by_narrow_heads,
    check_bounds,
    contiguous,
    is_traced,
    jit,
    operator,
    require_shape,
    unless_empty,
)

# %% [markdown]
# ## Three runs of the forward kernel
#
# By [the last chapter's table](06_backward_form.py#The-same-recurrence,-in-reverse), three gradients are linear
# attention themselves, with the arguments exchanged. The run for $dq$ goes forwards, and those for $dv$ and $dk$ go
# backwards.
#
# `REVERSE` makes [the kernel that ships](04_linear_attention.py) run backwards: it takes the last chunk first,
# exchanges $f$ and $z$, and transposes $E$. It also keeps each state one boundary later, since $dS'$ belongs to the
# chunk's end. Each run is affine in its state, so the driver can cut any of them into segments.
#
# ## A kernel for the decay's gradient
#
# That leaves $dg_r$, the sum of the [shares](06_backward_form.py#The-decay's-gradient) of the paths that cross step
# $r$. They are of four kinds: `pairs` of tokens, `reads` of the old state, `writes` to the new one, and the path
# `through` the whole chunk. The pairs that cross are a rectangle, from row $r$ down and in the columns before $r$.
#
# A kernel gets the rectangles of all the steps $r$ at once. Multiplying `pairs` by a triangle of ones gives a matrix
# whose row $r$ holds each column's sum from row $r$ down. A masked sum along that row then adds the columns before $r$.
# The shares of $f$ and $z$ need only the masked sum.


# %% tags=["ops"] module="recurrences.decay"
@jit
def crossing_pairs(pairs: tl.tensor, DOT: tl.constexpr) -> tl.tensor:
    """For each token, the sum of the pairs whose writer is before it, and whose reader is not."""
    t, s = tl.arange(0, pairs.shape[0])[:, None], tl.arange(0, pairs.shape[0])[None, :]
    ones = (s >= t).to(pairs.dtype)
    return tl.sum(tl.where(s < t, matmul(ones, pairs, DOT), 0), axis=1)


@jit
def crossing_ends(reads: tl.tensor, writes: tl.tensor) -> tl.tensor:
    """For each token, the sum of the writes before it, and of the reads from it on."""
    t, s = tl.arange(0, reads.shape[0])[:, None], tl.arange(0, reads.shape[0])[None, :]
    return tl.sum(tl.where(s < t, writes[None, :], reads[None, :]), axis=1)


# %% [markdown]
# ### One program for each chunk
#
# The shares need both $S$ and $dS'$, so when $g$ wants a gradient, the runs for $dq$ and $dk$ write down the state that
# enters each chunk. Those runs carry $S^\top$ and $dS^\top$, so what they keep is $V \times K$. After that the chunks
# no longer depend on each other, and each gets a program of its own.
#
# `own_chunk` finds it, by [slot](../1_triton/03_finding_chunks.py). It also gives the number of the boundary before the
# chunk, where $S$ is kept. $dS'$ is at the next boundary, $H$ states further on. `pairwise_dots` makes a $C \times C$
# matrix of dot products, from a block of features at a time, so that a wide head needs no more shared memory than a
# narrow one.


# %% tags=["ops"] module="recurrences.chunks"
@jit
def own_chunk(cu_seqlens: tl.tensor, N: tl.tensor, T: tl.tensor, H: tl.constexpr, C: tl.constexpr) -> Any:
    """In a grid of `slots * H` programs: this one's rows, the boundary before them, and whether there are none."""
    program = tl.program_id(0).to(tl.int64)
    n, _, start, end = find_chunk(program // H, cu_seqlens, N, T, C)
    rows = chunk_rows(start, end, program % H, H, C)
    return rows, boundary(start, n, program % H, H, C), start == end


@jit
def pairwise_dots(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    rows: Rows,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    DOT: tl.constexpr,
    ACC: tl.constexpr,
) -> tl.tensor:
    """`a @ b.T` for a chunk's rows of two tensors."""
    total = tl.zeros([rows.live.shape[0], rows.live.shape[0]], ACC)
    for block in tl.static_range((WIDTH + BLOCK - 1) // BLOCK):
        i = block * BLOCK + tl.arange(0, BLOCK)
        a, b = load_rows(a_ptr, rows, i, WIDTH), load_rows(b_ptr, rows, i, WIDTH)
        total += matmul(a, b.T, DOT)
    return total


# %% [markdown]
# The share of $\tau$ pays no heed to rows and columns, so we read the two states as flat lists.


# %% tags=["ops"] module="recurrences.states"
@jit
def state_dot(
    S_ptr: tl.tensor, dS_ptr: tl.tensor, number: tl.tensor, SIZE: tl.constexpr, ACC: tl.constexpr
) -> tl.tensor:
    """The sum of `S * dS` for one chunk, where a state has `SIZE` elements."""
    BLOCK: tl.constexpr = 8192  # two whole states might not fit in the registers
    total = tl.zeros([], ACC)
    for block in tl.static_range((SIZE + BLOCK - 1) // BLOCK):
        at = block * BLOCK + tl.arange(0, BLOCK)
        S = load(S_ptr + number * SIZE, at, at < SIZE, ACC)
        total += tl.sum(S * load(dS_ptr + number * SIZE, at, at < SIZE, ACC))
    return total


# %% [markdown]
# The kernel adds up the four kinds of share. The states were stored transposed, so it takes the share of $f_t$ as
# $f_t\, (do\, S^\top)_t \cdot q_t$, which is the same number, and that of $z_s$ likewise. Our formulas left out the
# scale. It goes with $q$, so it multiplies the pairs and the reads. `load_operand` loads a tile without widening it, as
# a matmul wants.


# %% tags=["ops"] module="common.memory"
@jit
def load_operand(ptr: tl.tensor, at: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(ptr + at, mask=inside, other=0)


# %% tags=["ops"] module="recurrences.linear.backward"
@jit(do_not_specialize=["N", "T"])
def linear_attn_bwd_decay_kernel(
    inputs: tl.tuple,
    do_ptr: tl.tensor,
    states_ptr: tl.tensor,
    dstates_ptr: tl.tensor,
    dg_ptr: tl.tensor,
    cu_seqlens: tl.tensor,
    scale: tl.float64,
    N: tl.int64,
    T: tl.int64,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    C: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    STAGES: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    DOT: tl.constexpr = inputs.v.dtype.element_ty
    rows, number, is_empty = own_chunk(cu_seqlens, N, T, H, C)
    if is_empty:
        return
    dnext_ptr = dstates_ptr + H * K * V
    through = state_dot(states_ptr, dnext_ptr, number, K * V, ACC)
    f, E, z, tau = chunk_factors(inputs.g, rows, C, ACC)
    W = scale.to(ACC) * E * pairwise_dots(inputs.q, inputs.k, rows, K, BK, DOT, ACC)
    dg = tau * through + crossing_pairs(W * pairwise_dots(do_ptr, inputs.v, rows, V, BV, DOT, ACC), DOT)
    reads, writes = tl.zeros([C], ACC), tl.zeros([C], ACC)
    for block in tl.range(0, tl.cdiv(K, BK) * tl.cdiv(V, BV), num_stages=STAGES):
        i = block // tl.cdiv(V, BV) * BK + tl.arange(0, BK)
        j = block % tl.cdiv(V, BV) * BV + tl.arange(0, BV)
        state, inside = state_tile(number, j, i, V, K)
        S, dS = load_operand(states_ptr, state, inside), load_operand(dnext_ptr, state, inside)
        do, v = load_rows(do_ptr, rows, j, V), load_rows(inputs.v, rows, j, V)
        reads += tl.sum(matmul(do, S, DOT) * load_rows(inputs.q, rows, i, K), axis=1)
        writes += tl.sum(matmul(v, dS, DOT) * load_rows(inputs.k, rows, i, K), axis=1)
    store_scalars(dg_ptr, rows, dg + crossing_ends(scale.to(ACC) * f * reads, z * writes))


# %% [markdown]
# ## Joining PyTorch
#
# The kernel for $dg$ has its own tiles, and the two runs need room for their states.


# %% tags=["ops"] module="recurrences.tiles"
def block_tiles(k: Tensor, v: Tensor) -> Tiles:
    """For a kernel whose programs each take one chunk, and go through its state in blocks."""
    C = chunk_length(k, v)
    return Tiles(C, tile_side(k.shape[3], C), tile_side(v.shape[3], C), stages=2, warps=4 if is_tuned(k, v) else 2)


# %% tags=["ops"] module="recurrences.states"
def count_boundaries(v: Tensor, N: Any, C: int) -> int:
    return v.shape[0] * v.shape[1] // C + 2 * N


def allocate_states(k: Tensor, v: Tensor, N: Any, C: int) -> Tensor:
    """A transposed state for each boundary and head. They only enter matmuls, so they can be rounded."""
    return v.new_empty(count_boundaries(v, N, C), *v.shape[2:], k.shape[3], dtype=operand_dtype(v))


# %% [markdown]
# The forward operator is one run. An operator's last parameter may be a named tuple of options. Here and in later
# rules, `group`, `entering` and `plan.alone` serve [several devices](05_segments.py#Across-devices). On one they do
# nothing.


# %% tags=["ops"] module="recurrences.linear.backward"
class Linear(NamedTuple):
    scale: float
    keep_final: bool
    segment: int | None = None
    group: str | None = None


@operator
def linear(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    options: Linear,
) -> tuple[Tensor, Tensor, Tensor]:
    check_bounds(cu_seqlens, total=v.shape[1])
    o, final = allocate_outputs(k, v, cu_seqlens, options.keep_final)
    entering = allocate_entering(k, v, initial, options.group)
    if not is_traced(v):
        chain = linear_chain(LinearInputs(q.contiguous(), k.contiguous(), v.contiguous(), contiguous(g)), options.scale)
        plan = plan_chunks(chain, cu_seqlens, options.segment, options.group)
        run_chunks(chain, plan, initial=initial, into=Outputs(*unless_empty(o, final)), entering=entering)
        clear_tail(cu_seqlens, o)
    return o, final, entering


# %% [markdown]
# It saves only its inputs. The backward makes a chain for each run, and launches those that are `wanted`.
# `allocate_gradients` makes room for just those. The chains share one plan, so that they number their states alike. The
# chain with the widest keys chooses it, since that is the hardest to cut.


# %% tags=["ops"] module="recurrences.linear.backward"
def transposed(states: Tensor | None) -> Tensor | None:
    return None if states is None else states.mT


@operator
def linear_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    do: Tensor,
    dfinal: Tensor | None,
    wanted: list[bool],
    options: Linear,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    gradients: Any = tuple(allocate_gradients([q, k, v, g, initial], wanted))
    if is_traced(v):
        return gradients
    dq, dk, dv, dg, dinitial = unless_empty(*gradients)
    q, k, v, g, do = q.contiguous(), k.contiguous(), v.contiguous(), contiguous(g), do.contiguous()
    for_dq = linear_chain(LinearInputs(q=do, k=v, v=k, g=g), options.scale)
    for_dk = linear_chain(LinearInputs(q=v, k=do, v=q, g=g), options.scale, reverse=True)
    for_dv = linear_chain(LinearInputs(q=k, k=q, v=do, g=g), options.scale, reverse=True)
    widest = max(for_dv, for_dk, key=lambda chain: chain.inputs.k.shape[3])
    plan = plan_chunks(widest, cu_seqlens, options.segment, options.group)
    tiles = block_tiles(k, v)
    states, dstates = (None if dg is None else allocate_states(k, v, plan.N, tiles.C) for _ in range(2))

    if dv is not None or dinitial is not None or plan.group is not None:
        dfinal = run_chunks(for_dv, plan, initial=dfinal, into=Outputs(o=dv, final=dinitial))
    if dk is not None or dg is not None:
        run_chunks(for_dk, plan.alone, initial=transposed(dfinal), into=Outputs(o=dk, states=dstates))
    if dq is not None or dg is not None:
        run_chunks(for_dq, plan.alone, initial=transposed(initial), into=Outputs(o=dq, states=states))
    if dg is not None:
        inputs, constants = LinearInputs(q, k, v, g), tiles.constants(k, v)
        linear_attn_bwd_decay_kernel[(plan.slots(tiles.C) * v.shape[2],)](
            inputs, do, states, dstates, dg, plan.cu_seqlens, options.scale, plan.N, plan.T, **constants
        )
    clear_tail(cu_seqlens, *gradients[:4])
    return gradients


# %% [markdown]
# The forward has two results, which `outputs` names, and so two upstream gradients: `do` for the output, and `dfinal`
# for the final state. A loss may use only one of the two, and then the other is None. `upstream_of` puts zeros in place
# of a missing `do`. `call.wants` says which inputs need a gradient. `entering` is a *by-product*: a third result,
# which is only there to be saved.


# %% tags=["ops"] module="recurrences.states"
def upstream_of(v: Tensor, do: Tensor | None, dfinal: Tensor | None, keep_final: bool) -> tuple[Tensor, Tensor | None]:
    """Autograd gives None for a result that was not used. The kernels can do without `dfinal`, but not without `do`."""
    return torch.zeros_like(v) if do is None else do, dfinal if keep_final else None


# %% tags=["ops"] module="recurrences.linear.backward"
LINEAR_INPUTS = "q", "k", "v", "g", "initial"


@linear.backward(saving=[*LINEAR_INPUTS, "cu_seqlens", "entering"], outputs=["o", "final"], by_products=["entering"])
def linear_gradients(call: Call, do: Tensor | None, dfinal: Tensor | None) -> dict[str, Tensor]:
    upstream = upstream_of(call.v, do, dfinal, call.options.keep_final)
    inputs = from_entering(call).values(*LINEAR_INPUTS, "cu_seqlens")
    arguments: Any = *inputs, *upstream, call.wants(*LINEAR_INPUTS), call.options
    return dict(zip(LINEAR_INPUTS, linear_backward(*arguments), strict=True))


# %% [markdown]
# A public function will check its arguments with `require_recurrence`, and its decays with `require_scalars`. Both
# sides of a matmul must have one dtype, so `q` and `k` take that of `v`.
#
# Keys may have at most 256 features. The runs for $dq$ and $dk$ take $v$ and $do$ as keys, so that limits $V$ too. But
# the columns of a state never meet. So `by_narrow_heads` passes a wider head as several narrow ones, each with a copy
# of the keys, and autograd adds up the copies' gradients.


# %% tags=["ops"] module="recurrences.arguments"
def require_scalars(v: Tensor, **scalars: Tensor) -> None:
    B, T, H, _ = v.shape
    for name, tensor in scalars.items():
        require_shape(name, tensor, (B, T, H), "one number for each token and head of v", v.device)


# %% tags=["ops"] module="recurrences.linear.backward"
def by_three_runs(
    inputs: LinearInputs, initial: Tensor | None, cu_seqlens: Tensor | None, options: Linear
) -> tuple[Tensor, Tensor]:
    def recurrence(q: Tensor, k: Tensor, g: Tensor | None, v: Tensor, initial: Tensor | None) -> Any:
        return linear(q.to(v.dtype), k.to(v.dtype), v, g, initial, cu_seqlens, options)

    return by_narrow_heads(recurrence, (inputs.q, inputs.k, inputs.g), inputs.v, initial)


# %% [markdown]
# The public function, `chunk_simple_gla`, checks its arguments and calls that. It also takes grouped heads, so we
# [write it](15_mamba2_operators.py#Linear-attention,-with-groups) once we have kernels for those. Until then this one
# stands in for it.


# %% tags=["checks"] module="recurrences.linear.backward"
def linear_attention(q: Tensor, k: Tensor, v: Tensor, g: Tensor | None = None, **others: Any) -> Any:
    keep_final = others.get("output_final_state", False)
    options = Linear(default_scale(others.get("scale"), q.shape[3]), keep_final, others.get("segment"))
    o, final = by_three_runs(LinearInputs(q, k, v, g), others.get("initial_state"), others.get("cu_seqlens"), options)
    return o, final if keep_final else None


# %% [markdown]
# ## Checks
#
# Every case compares all the gradients with the float64 recurrence. The comparison bounds the error of each row along
# the last axis. But a row of $dg$ has only $H$ numbers, and a few numbers can cancel by chance. So with `join_scalars`,
# all of a sequence's numbers count as one row. In 16 bits we again allow two roundings.


# %% tags=["checks"] module="recurrences.linear.backward"
def assert_gradients_match(function: Any, reference: Any, inputs: dict[str, Any]) -> None:
    roundings = 2 if any(isinstance(each, Tensor) and each.itemsize == 2 for each in inputs.values()) else 0
    lab.assert_matches_reference(function, reference, roundings=roundings, join_scalars=True, **inputs)


HEAD_SIZES = [(64, 64), (64, 128), (128, 64), (128, 128), (64, 256), (128, 256), (256, 64), (256, 128), (256, 256)]
HEAD_SIZES += [(16, 16), (32, 48), (96, 192), (100, 201)]
CUT_HEADS = [(K, V, dtype) for K in (64, 128) for V in (64, 128) for dtype in (BF16, FP16)]  # for long sequences


@lab.check(
    lab.case(shape=(2, 70, 2, 20, 7), scale=0.3),
    lab.case(shape=(1, 130, 1, 64, 128), dtype=BF16),
    lab.case(shape=(1, 40, 1, 72, 120), dtype=FP16),
    lab.case(shape=(1, 98, 1, 8, 12), lengths=[0, 32, 1, 65, 0]),
    lab.case(shape=(1, 20, 1, 256, 20), dtype=FP16, g=None, initial_state=None, output_final_state=False),
    lab.full_size(shape=(1, 4096, 4, 128, 128), dtype=BF16),
    lab.full_size(shape=(1, 4096, 16, 64, 64), dtype=BF16, g=None),
    *(lab.full_size(shape=(1, 8200, 1, K, V), dtype=dtype) for K, V, dtype in CUT_HEADS),
    lab.full_size(shape=(1, 8200, 1, 128, 128), dtype=BF16, g=None),
    *(lab.full_size(shape=(1, 200, 16, K, V), dtype=BF16) for K, V in HEAD_SIZES),
    *(lab.full_size(shape=(1, 400, 16, K, V), dtype=dtype, g=None) for K, V in HEAD_SIZES for dtype in (BF16, FP16)),
    *(lab.full_size(shape=(1, 200, 16, K, K), dtype=dtype) for K in (64, 128, 256) for dtype in (FP16, FP32)),
    *(lab.full_size(shape=(1, 400, 3, K, K), dtype=BF16, lengths=[130, 0, 270], g=None) for K in (64, 128, 256)),
)
def linear_matches_reference(
    shape: tuple[int, ...], dtype: torch.dtype = FP32, lengths: list[int] | None = None, **changes: Any
) -> None:
    assert_gradients_match(linear_attention, chunk_simple_gla_ref, attention_inputs(shape, dtype, lengths) | changes)


@lab.check(*(lab.case(decays=each) for each in DECAYS))
def linear_takes_any_decay(decays: tuple[float, ...]) -> None:
    inputs = with_decays(attention_inputs((1, 64, 1, 8, 5)), decays)
    assert_gradients_match(linear_attention, chunk_simple_gla_ref, inputs)


@lab.check(lab.case(lengths=None), lab.case(lengths=[33, 0, 2]))
def linear_passes_gradcheck(lengths: list[int] | None) -> None:
    lab.assert_gradcheck(linear_attention, **attention_inputs((1, 35, 1, 3, 2), torch.float64, lengths))


@lab.check()
def linear_streams() -> None:
    streamed = in_pieces(linear_attention, [35, 1, 0, 6], ["q", "k", "v", "g"], "initial_state")
    assert_gradients_match(streamed, chunk_simple_gla_ref, attention_inputs((1, 42, 1, 8, 5)))


@lab.check(
    lab.case(shape=(2, 40, 1, 8, 5)),
    lab.case(shape=(1, 70, 2, 4, 6), lengths=[0, 3, 65, 2]),
    lab.case(shape=(1, 40, 1, 66, 3)),
)
def linear_runs_in_segments(**options: Any) -> None:
    in_segments = functools.partial(linear_attention, segment=32)
    assert_gradients_match(in_segments, chunk_simple_gla_ref, attention_inputs(**options))


# %%
lab.run(
    linear_matches_reference, linear_takes_any_decay, linear_passes_gradcheck, linear_streams, linear_runs_in_segments
)

# %% [markdown]
# ### The contract
#
# Every recurrence's example for the contract starts from these arguments. The contract tries sequences as short as one
# token, where the errors have no chance to average out. So those examples get twice the allowance of the checks above.


# %% tags=["checks"] module="recurrences.linear.backward"
def attention_example(sample: lab.Sample, group: int = 1) -> dict[str, Any]:
    D = max(sample.D, 16) if sample.D and sample.dtype.itemsize == 2 else sample.D  # or 16-bit sums cancel by chance
    H, (K, V) = sample.H, sample.choose((D, D), (D, D // 2 + 1), (D // 2, D))
    g = sample.adjusted(sample.tokens(group * H), lambda x: -x.sigmoid() / 8)
    tensors = {"q": sample.tokens(H, K), "k": sample.tokens(H, K), "v": sample.tokens(group * H, V), "g": g}
    state = {"initial_state": sample.choose(None, sample.per_sequence(group * H, K, V))}
    options = {"scale": sample.choose(None, 0.5), "output_final_state": sample.choose(False, True)}
    return tensors | state | options | {"cu_seqlens": sample.cu_seqlens()}


# %% [markdown]
# ## Performance
#
# The floor for forward and backward is eleven passes: four forward, and then four reads and three writes. With no decay
# we make four runs of four passes, so we expect 16 ÷ 11 = 1.45 times the floor at best.


# %% tags=["checks"] module="recurrences.linear.backward"
@lab.benchmark(
    "Linear attention, forward and backward, 8 × T × 16 × 128",
    sizes=LENGTHS,
    target=lab.NearPeer(1, "fla"),
    variants=VARIANTS | {"a decay": {"gated": True}},
)
def linear_backward_speed(T: int = 4096, packed: bool = False, gated: bool = False) -> lab.Workload:
    return linear_workload(linear_attention, speed_inputs(T, packed, gated), 11, backward=True)


# %%
lab.show(linear_backward_speed)

# %% [markdown]
# We are about a tenth above that estimate, just as the forward was above its own, and need no memory beyond the
# results. fla stores the states and their gradients, and takes over twice as long. On the left the time is the host's,
# for four launches, and up to about a thousand tokens softmax attention is the faster.
#
# A decay with a gradient nearly triples the time. Each run slows down, two of them write their states, and the
# kernel for $dg$ reads eight passes more.
#
# ## Takeaways
#
# - One kernel can serve a forward pass and most of its backward. A `constexpr` turns time round.
# - Keep states only for the gradient that needs them. Once they are kept, each chunk can have a program of its own.
# - Run only what the wanted gradients need, and check every one of them.
#
# ## Exercises
#
# **1.** Write a whole operator, for a rule with no decay in which a token does not read its own write:
# $o_t = \sum_{s < t} (q_t \cdot k_s)\, v_s$. One kernel is enough. With `REVERSE` it sums over $s > t$ instead, and the
# three gradients are runs of it. The tensors are `float32`, $K$ and $V$ are 16 or 32, and the grid is `(B, H)`.


# %%
# The checker of exercise 1. Run it before the cell below.
@lab.exercise(hint="In reverse, both the order of the chunks and the mask turn round. For the runs, see the table.")
def whole_operator(function):
    def reference(q, k, v):
        return torch.einsum("bhts,bshj->bthj", torch.einsum("bthi,bshi->bhts", q, k).tril(-1), v)

    q, k = lab.randn(2, 2, 37, 2, 16)
    lab.assert_matches_reference(function, reference, q=q, k=k, v=lab.randn(2, 37, 2, 32))


# %% tags=["exercise"]
@jit
def my_kernel(q_ptr, k_ptr, v_ptr, o_ptr, T, H, K: tl.constexpr, V: tl.constexpr, REVERSE: tl.constexpr):
    # Carry a state of zeros through chunks of 16, in either order. `load_rows` and `matmul` will save you some lines.
    pass


@operator
def my_attention(q: Tensor, k: Tensor, v: Tensor, reverse: bool) -> Tensor:
    (B, T, H, K), o = q.shape, v.new_empty(v.shape)
    my_kernel[(B, H)](q.contiguous(), k.contiguous(), v.contiguous(), o, T, H, K, v.shape[3], reverse)
    return o


@my_attention.backward(saving=["q", "k", "v"])
def my_gradients(call, do):
    return {"q": 0 * call.q, "k": 0 * call.k, "v": 0 * call.v}  # make each a run of my_attention


whole_operator.attempt(lambda q, k, v: my_attention(q, k, v, False))

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# Every factor is 1, and $E$ has lost its diagonal. The derivation never asked what $E$ holds, so its table stands.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 1, in code
@jit
def strict_kernel(q_ptr, k_ptr, v_ptr, o_ptr, T, H, K: tl.constexpr, V: tl.constexpr, REVERSE: tl.constexpr):
    b, h, t, i, j = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, 16), tl.arange(0, K), tl.arange(0, V)
    seen = t[:, None] < t[None, :] if REVERSE else t[:, None] > t[None, :]
    S, chunks = tl.zeros([K, V], tl.float32), tl.cdiv(T, 16)
    for c in range(chunks):
        rows = chunk_rows(b * T + 16 * (chunks - 1 - c if REVERSE else c), b * T + T, h, H, 16)
        q, k, v = load_rows(q_ptr, rows, i, K), load_rows(k_ptr, rows, i, K), load_rows(v_ptr, rows, j, V)
        W = tl.where(seen, matmul(q, k.T, tl.float32), 0)
        store_rows(o_ptr, rows, j, V, matmul(q, S, tl.float32) + matmul(W, v, tl.float32))
        S += matmul(k.T, v, tl.float32)


@operator
def strict(q: Tensor, k: Tensor, v: Tensor, reverse: bool) -> Tensor:
    (B, T, H, K), o = q.shape, v.new_empty(v.shape)
    strict_kernel[(B, H)](q.contiguous(), k.contiguous(), v.contiguous(), o, T, H, K, v.shape[3], reverse)
    return o


@strict.backward(saving=["q", "k", "v"])
def strict_gradients(call, do):
    q, k, v, back = call.q, call.k, call.v, not call.reverse
    return {"q": strict(do, v, k, call.reverse), "k": strict(v, do, q, back), "v": strict(k, q, do, back)}


whole_operator.verify(lambda q, k, v: strict(q, k, v, False))

# %% [markdown]
# ## Sources
#
# - The operator's name and arguments are those of [fla](https://github.com/fla-org/flash-linear-attention), the code of
#   [Gated Linear Attention Transformers](https://arxiv.org/abs/2312.06635), by Songlin Yang and others.
