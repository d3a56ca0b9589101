# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # GLA, for training and for decoding
#
# **Needs:** [GLA's backward pass](09_gla_backward.py).
#
# This chapter joins GLA's kernels to PyTorch as `chunk_gla`. It adds a recurrent kernel for *decoding*, or generating
# token by token, which also serves a scalar decay. Then it checks every shape that we ship, and times them.

# %%
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP16, FP32, in_pieces
from fla_book.checks.recurrences.halves import weights_by_halves
from fla_book.checks.recurrences.linear.backward import HEAD_SIZES, assert_gradients_match, attention_example
from fla_book.checks.recurrences.linear.forward import DECAYS, with_decays
from fla_book.checks.recurrences.linear.gla.forward import gla_inputs
from fla_book.ops.common.memory import load, slot_and_channels, store_if_wanted
from fla_book.ops.common.varlen import clear_tail, count_sequences, sequence_bounds
from fla_book.ops.recurrences.arguments import default_scale, require_recurrence, require_scalars
from fla_book.ops.recurrences.driver import Outputs, allocate_entering, from_entering, run_chunks
from fla_book.ops.recurrences.linear.backward import Linear, linear_backward
from fla_book.ops.recurrences.linear.gla.backward import Gla, gla_backward
from fla_book.ops.recurrences.linear.gla.forward import GlaInputs, prepare_gla
from fla_book.ops.recurrences.linear.gla.reference import chunk_gla_ref
from fla_book.ops.recurrences.states import (
    allocate_outputs,
    returned_state,
    state_tile,
    states_or_none,
    turned,
    upstream_of,
)
from fla_book.runtime import (
    INDICES,
    Call,
    accumulator,
    accumulator_dtype,
    allocate,
    by_narrow_heads,
    cdiv,
    check_bounds,
    check_indices,
    contiguous,
    count_parts,
    group_of,
    in_dtype_of,
    is_traced,
    jit,
    next_power_of_2,
    operator,
    pool_operator,
    require_flag,
    require_shape,
    require_tensor,
    share_among,
    sliced,
    unless_empty,
)

# %% [markdown]
# ## By chunks
#
# The forward operator saves only its inputs. Every kernel takes the values in blocks, so they can be of any width.
# `gradients_by` takes the backward operator as an argument, since decoding will use it too. `sliced` lets a
# public function take a `process_group`, for [a sequence on several devices](../6_models/09_context_parallelism.py).


# %% tags=["ops"] module="recurrences.linear.gla.operators"
@operator
def gla_by_chunks(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, initial: Tensor | None, cu_seqlens: Tensor | None, options: Gla
) -> tuple[Tensor, Tensor, Tensor]:
    check_bounds(cu_seqlens, total=v.shape[1])
    o, final = allocate_outputs(k, v, cu_seqlens, options.keep_final)
    entering = allocate_entering(k, v, initial, options.group)
    if not is_traced(v):
        inputs = GlaInputs._make(each.contiguous() for each in (q, k, v, g))
        chain, plan = prepare_gla(inputs, cu_seqlens, options.scale, options.segment, options.group)
        run_chunks(chain, plan, initial=initial, into=Outputs(*unless_empty(o, final)), entering=entering)
        clear_tail(cu_seqlens, o)
    return o, final, entering


GLA_INPUTS = *GlaInputs._fields, "initial"


def gradients_by(backward: Any, options: Any, call: Call, do: Tensor | None, dfinal: Tensor | None) -> dict[str, Any]:
    v_first = call.options.v_first
    upstream = upstream_of(call.v, do, turned(dfinal, v_first), call.options.keep_final)
    inputs = call.q, call.k, call.v, call.g, turned(call.initial, v_first), call.cu_seqlens
    *gradients, dinitial = backward(*inputs, *upstream, call.wants(*GLA_INPUTS), options)
    return dict(zip(GLA_INPUTS, [*gradients, turned(dinitial, v_first)], strict=True))


@gla_by_chunks.backward(
    saving=[*GLA_INPUTS, "cu_seqlens", "entering"], outputs=["o", "final"], by_products=["entering"]
)
def gla_chunk_gradients(call: Call, do: Tensor | None, dfinal: Tensor | None) -> dict[str, Tensor]:
    return gradients_by(gla_backward, call.options, from_entering(call), do, dfinal)


# %% tags=["ops"] module="recurrences.halves"
def require_decays(name: str, g: Tensor, k: Tensor, v: Tensor) -> None:
    B, T, H, _ = v.shape
    require_shape(name, g, (B, T, H, k.shape[3]), "a key's width for each token and head of v", v.device)


# %% tags=["api"] module="recurrences.linear.gla.operators"
@sliced("v")
def chunk_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    process_group: Any = None,
) -> tuple[Tensor, Tensor | None]:
    """Gated linear attention, by chunks: for each token `S ← diag(exp g) S + k vᵀ`, and then `o = scale · qᵀS`.

    Args:
        q: `[B, T, H / group, K]`, with K at most 256. So is `k`. Both are rounded to the dtype of `v`.
            Each head serves a group of neighbouring heads of `v`, which is often just one.
        v: `[B, T, H, V]`.
        g: `[B, T, H, K]`, the natural logarithms of the decay factors, from 0 to −inf.
        scale: None means `K ** -0.5`.
        initial_state: `[N, H, K, V]`. None stands for zeros.
        output_final_state: Return the state after each sequence. For an empty one, that is its initial state.
        state_v_first: Both states are `[N, H, V, K]`.
        cu_seqlens: The `[N + 1]` bounds of packed sequences. B is then 1.
        process_group: Each of its ranks passes an equal slice of the T axis, in order. `cu_seqlens` and both states
            describe the whole.

    Returns:
        The output, like `v`, and the final state or None. The state is float32, or float64 if `v` is.
    """
    require_recurrence({"q": q, "k": k}, v, initial_state, cu_seqlens, grouped=True, v_first=state_v_first)
    require_decays("g", g, k, v)
    require_flag("output_final_state", output_final_state)
    options = Gla(default_scale(scale, q.shape[3]), output_final_state, group=group_of(process_group))
    initial = turned(initial_state, state_v_first)
    o, final, _ = gla_by_chunks(q.to(v.dtype), k.to(v.dtype), v, g, initial, cu_seqlens, options)
    return o, returned_state(final, output_final_state, state_v_first)


# %% [markdown]
# ## Token by token
#
# A step of decoding has one token, so chunks gain nothing. Its cost is to read the state and write it back, and one
# kernel should do just that.
#
# ### Where the states are
#
# A server keeps the states of all its requests as the rows of one tensor, a *pool*, and each step serves some of them.
# Copying those out and back would triple the cost. So every recurrent kernel can also take the pool, with an index for
# each sequence, and update those rows where they lie. [Serving](../6_models/10_serving.py) derives and checks the code
# below, and until then you can take `pool` to be `None`.


# %% fold="Finding a row of a pool" tags=["ops"] module="common.pools"
class Pool(NamedTuple):
    indices: Any
    rows: Any
    stride: Any  # from one row to the next


def open_pool(states: Tensor, indices: Tensor, name: str = "state_indices") -> Pool:
    check_indices(name, indices, states.shape[0])
    return Pool(indices.contiguous(), states.shape[0], states.stride(0))


@jit
def pool_row(pool: Pool, n: tl.tensor) -> tl.tensor:
    """Sequence n's. It is negative for padding, and for an index beyond the pool."""
    row = tl.load(pool.indices + n).to(tl.int64)
    return tl.where(row < pool.rows, row, -1)


@jit
def clear_rows(
    ptr: tl.tensor, at: tl.tensor, inside: tl.tensor, first: tl.tensor, stop: tl.tensor, WIDTH: tl.constexpr
) -> None:
    if ptr is not None:
        for token in range(first, stop):
            tl.store(ptr + tl.cast(token, tl.int64) * WIDTH + at, 0, mask=inside)


def require_pool(
    pool: Any, indices: Any, N: int, row: Any, like: Tensor, names: tuple[str, str] = ("state_pool", "state_indices")
) -> None:
    """For N sequences, each of which has a state of the shape `row`."""
    pool_name, indices_name = names
    require_tensor(pool_name, pool, device=like.device)
    require_tensor(indices_name, indices, dtypes=INDICES, device=like.device)
    if pool.shape[1:] != row:
        raise ValueError(f"{pool_name} has shape {list(pool.shape)}; expected rows of shape {list(row)}")
    if indices.shape != (N,):
        raise ValueError(f"{indices_name} has shape {list(indices.shape)}; expected [{N}], an index for each sequence")
    if not (pool.is_contiguous() or (pool[0].is_contiguous() and pool.stride(0) >= pool[0].numel())):
        raise ValueError(f"{pool_name} has strides {list(pool.stride())}; expected contiguous rows that do not overlap")


def has_pool(pool: Tensor | None, indices: Tensor | None, initial: Tensor | None) -> bool:
    if pool is None and indices is None:
        return False
    if initial is not None:
        raise ValueError("initial_state is given with state_pool or state_indices; expected one or the other")
    return True


# %% fold="A recurrence's states, in a pool or not" tags=["ops"] module="recurrences.states"
class StepStates(NamedTuple):
    """Where a recurrent kernel finds its states, and where it leaves them."""

    initial: Tensor
    given: int
    final: Tensor  # empty if it is not wanted
    pool: Pool | None = None


def own_states(
    k: Tensor, v: Tensor, initial: Tensor | None, cu_seqlens: Tensor | None, keep_final: bool, v_first: bool
) -> StepStates:
    N, (_, _, H, V), K = count_sequences(v, cu_seqlens), v.shape, k.shape[3]
    final = allocate(v, (N, H, V, K) if v_first else (N, H, K, V), accumulator_dtype(v.dtype) if keep_final else None)
    return StepStates(*states_or_none(initial, v), final)


def pooled_states(pool: Tensor, indices: Tensor) -> StepStates:
    return StepStates(pool, indices.shape[0], pool, open_pool(pool, indices))


def require_state_pool(pool: Any, indices: Any, k: Tensor, v: Tensor, cu_seqlens: Tensor | None, v_first: bool) -> None:
    (_, _, H, V), K = v.shape, k.shape[3]
    require_pool(pool, indices, count_sequences(v, cu_seqlens), (H, V, K) if v_first else (H, K, V), v)


@jit
def into_pool(
    pool: Pool,
    tile: tl.tuple,
    o_ptr: tl.tensor,
    head: tl.tensor,
    j: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
) -> Any:
    """A state's offsets and mask within the pool, and where its steps stop. Padding has none, and outputs of zero."""
    state, inside = tile
    row = pool_row(pool, head // H)
    stop_steps = tl.where(row >= 0, stop, first)
    clear_rows(o_ptr, head % H * V + j, j < V, stop_steps, stop, H * V)
    return state + (row * pool.stride - head // H * H * K * V), inside & (row >= 0), stop_steps


@jit
def leave_state(ptr: tl.tensor, pool: Pool, state: tl.tensor, S: tl.tensor, inside: tl.tensor) -> None:
    if pool is not None:
        tl.debug_barrier()  # two threads may hold the same element, and both must have read it
    store_if_wanted(ptr, state, S, inside)


# %% [markdown]
# ### The kernel
#
# A program holds some columns of one state. It reads them in whichever layout they have, since a transposed copy would
# double the traffic. `g` may have one number for each head, or be absent. `pool_operator` is `operator` for a function
# that overwrites a pool.


# %% tags=["ops"] module="recurrences.linear.gla.operators"
@jit(do_not_specialize=["given", "T"])
def gla_recurrent_kernel(
    inputs: tl.tuple,
    initial_ptr: tl.tensor,
    outputs: tl.tuple,
    pool: tl.tuple,
    cu_seqlens: tl.tensor,
    scale: tl.float64,
    given: tl.int64,
    T: tl.int64,
    GROUP: tl.constexpr,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    SCALAR: tl.constexpr,
    V_FIRST: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    head, j = slot_and_channels(V, BV)
    n, h, i = head // H, head % H, tl.arange(0, BK)
    first, stop = sequence_bounds(cu_seqlens, n, T)
    state, inside = state_tile(head, i, j, K, V)
    if V_FIRST:
        state = (head * V + j[None, :]) * K + i[:, None]
    if pool is not None:
        state, inside, stop = into_pool(pool, (state, inside), outputs.o, head, j, first, stop, H, K, V)
    S = load(initial_ptr, state, inside & (n < given), ACC)
    for token in tl.range(first, stop, num_stages=3):
        row = tl.cast(token, tl.int64) * H + h
        q, k = load(inputs.q, row // GROUP * K + i, i < K, ACC), load(inputs.k, row // GROUP * K + i, i < K, ACC)
        if SCALAR:
            S *= tl.exp(tl.load(inputs.g + row).to(ACC))
        elif inputs.g is not None:
            S *= tl.exp(load(inputs.g, row * K + i, i < K, ACC))[:, None]
        S += k[:, None] * load(inputs.v, row * V + j, j < V, ACC)[None, :]
        store_if_wanted(outputs.o, row * V + j, scale.to(ACC) * tl.sum(q[:, None] * S, axis=0), j < V)
    leave_state(outputs.final, pool, state, S, inside)


def run_gla_steps(inputs: Any, states: StepStates, cu_seqlens: Tensor | None, options: Gla) -> Tensor:
    _, k, v, g = inputs
    N, (B, T, H, V), (_, _, key_heads, K) = count_sequences(v, cu_seqlens), v.shape, k.shape
    check_bounds(cu_seqlens, total=T)
    o = v.new_empty(B, T, H, V)
    if not is_traced(v):
        inputs, outputs = GlaInputs._make(map(contiguous, inputs)), Outputs(*unless_empty(o, states.final))
        BK = next_power_of_2(K)
        BV = min(next_power_of_2(V), 4096 // BK)
        pointers = inputs, states.initial, outputs, states.pool, contiguous(cu_seqlens)
        sizes = max(H // max(key_heads, 1), 1), H, K, V, BK, BV
        choices = g is not None and g.ndim == 3, options.v_first, accumulator(v.dtype)
        grid = (N * H * cdiv(V, BV),)
        gla_recurrent_kernel[grid](*pointers, options.scale, states.given, T, *sizes, *choices, num_warps=2)
        clear_tail(cu_seqlens, o)
    return o


@operator
def gla_by_steps(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, initial: Tensor | None, cu_seqlens: Tensor | None, options: Gla
) -> tuple[Tensor, Tensor]:
    states = own_states(k, v, initial, cu_seqlens, options.keep_final, options.v_first)
    return run_gla_steps((q, k, v, g), states, cu_seqlens, options), states.final


@pool_operator
def gla_in_pool(
    inputs: list[Tensor | None], pool: Tensor, indices: Tensor, cu_seqlens: Tensor | None, options: Gla
) -> Tensor:
    return run_gla_steps(inputs, pooled_states(pool, indices), cu_seqlens, options)


# %% [markdown]
# Both chunked backward passes need nothing but the inputs, so they serve here too. That of a scalar decay takes no
# groups, so we give each head a copy of its query and key, and add up their gradients. In `float16` one head's could
# overflow where the sum fits, so the copies are `float32`. Nor does it take values wider than a tile, so we split those
# before the forward pass.


# %% tags=["ops"] module="recurrences.linear.gla.operators"
def scalar_backward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, initial: Tensor | None, bounds: Any, do: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    group = v.shape[2] // max(k.shape[2], 1)
    if group <= 1:
        return linear_backward(q, k, v, g, initial, bounds, do, *rest)

    def summed(gradient: Tensor) -> Tensor:
        is_wanted = gradient.ndim == 4
        return gradient.unflatten(2, (k.shape[2], group)).sum(3).to(k.dtype) if is_wanted else gradient

    queries, keys = share_among(group, q, dim=2), share_among(group, k, dim=2)
    dq, dk, dv, *others = linear_backward(queries, keys, v.to(keys.dtype), g, initial, bounds, do.to(keys.dtype), *rest)
    return summed(dq), summed(dk), dv.to(v.dtype), *others


@gla_by_steps.backward(saving=[*GLA_INPUTS, "cu_seqlens"], outputs=["o", "final"])
def gla_step_gradients(call: Call, do: Tensor | None, dfinal: Tensor | None) -> dict[str, Tensor]:
    if call.g is not None and call.g.ndim == 4:
        return gradients_by(gla_backward, call.options, call, do, dfinal)
    return gradients_by(scalar_backward, Linear(call.options.scale, call.options.keep_final), call, do, dfinal)


def scalar_steps(inputs: Any, initial: Tensor | None, cu_seqlens: Tensor | None, options: Gla) -> tuple[Tensor, Tensor]:
    q, k, v, g = inputs

    def recurrence(q: Tensor, k: Tensor, g: Tensor | None, v: Tensor, start: Tensor | None) -> Any:
        o, final = gla_by_steps(q.to(v.dtype), k.to(v.dtype), v, g, turned(start, options.v_first), cu_seqlens, options)
        return o, turned(final, options.v_first)

    o, final = by_narrow_heads(recurrence, (q, k, g), v, turned(initial, options.v_first))
    return o, turned(final, options.v_first).contiguous()


def checked_gla_steps(
    inputs: Any, scale: float | None, states: Any, keep_final: bool, v_first: bool, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    (q, k, v, g), (initial, pool, indices) = inputs, states
    require_flag("output_final_state", keep_final)
    options = Gla(default_scale(scale, q.shape[3]), keep_final, v_first)
    if has_pool(pool, indices, initial):
        require_state_pool(pool, indices, k, v, cu_seqlens, v_first)
        return gla_in_pool([*in_dtype_of(v, q, k), v, g], pool, indices, cu_seqlens, options), None
    if (g is None or g.ndim == 3) and count_parts(v) > 1:
        o, final = scalar_steps(inputs, initial, cu_seqlens, options)
    else:
        q, k = in_dtype_of(v, q, k)
        o, final = gla_by_steps(q, k, v, g, initial, cu_seqlens, options)
    return o, final if keep_final else None


# %% fold="The public functions, and their references" tags=["api"] module="recurrences.linear.gla.operators"
def fused_recurrent_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gk: Tensor | None = None,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    state_pool: Tensor | None = None,
    state_indices: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_gla` one token at a time, for decoding. `gk` is its `g`, and None means no decay.

    With `state_pool` in place of `initial_state`, sequence n starts from its row `state_indices[n]`, and overwrites
    it. A negative index marks padding. The call then returns no state, and has no gradient.
    """
    require_recurrence({"q": q, "k": k}, v, initial_state, cu_seqlens, grouped=True, v_first=state_v_first)
    if gk is not None:
        require_decays("gk", gk, k, v)
    states = initial_state, state_pool, state_indices
    return checked_gla_steps((q, k, v, gk), scale, states, output_final_state, state_v_first, cu_seqlens)


def fused_recurrent_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    state_pool: Tensor | None = None,
    state_indices: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_simple_gla` one token at a time, for decoding. It takes a pool as `fused_recurrent_gla` does."""
    require_recurrence({"q": q, "k": k}, v, initial_state, cu_seqlens, grouped=True, v_first=state_v_first)
    if g is not None:
        require_scalars(v, g=g)
    states = initial_state, state_pool, state_indices
    return checked_gla_steps((q, k, v, g), scale, states, output_final_state, state_v_first, cu_seqlens)


def fused_recurrent_gla_ref(
    q: Tensor, k: Tensor, v: Tensor, gk: Tensor | None = None, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    """`fused_recurrent_gla` in plain PyTorch."""
    return chunk_gla_ref(q, k, v, v.new_zeros(*v.shape[:3], 1) if gk is None else gk, **kwargs)


def fused_recurrent_simple_gla_ref(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None = None, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    """`fused_recurrent_simple_gla` in plain PyTorch."""
    return fused_recurrent_gla_ref(q, k, v, None if g is None else g[..., None], **kwargs)


# %% [markdown]
# ## Checks
#
# The full-size cases take every tuned shape, whole, packed and in segments. The decay's dtype makes another compiled
# kernel, so they try it in both 16 and 32 bits.


# %% tags=["checks"] module="recurrences.linear.gla.operators"
FEATURE_HEADS = [*HEAD_SIZES, (256, 512)]


@lab.check(
    lab.case(shape=(2, 20, 1, 40, 18), scale=0.3),
    lab.case(shape=(1, 70, 1, 64, 128), dtype=BF16, g_dtype=BF16),
    lab.case(shape=(1, 38, 2, 16, 12), dtype=FP16, lengths=[0, 33, 3], group=2),
    *(lab.full_size(shape=(1, 200, 16, K, V), dtype=BF16) for K, V in FEATURE_HEADS),
    *(
        lab.full_size(shape=(1, 400, 16, K, V), dtype=BF16, g_dtype=BF16, lengths=[130, 0, 270], group=2)
        for K, V in FEATURE_HEADS
    ),
    *(lab.full_size(shape=(1, 8200, 1, K, V), dtype=BF16) for K in (64, 128) for V in (64, 128, 256)),
    lab.full_size(shape=(1, 2100, 32, 128, 128), dtype=BF16, g_dtype=BF16),
    *(lab.full_size(shape=(1, 200, 16, K, K), dtype=dtype) for K in (64, 128, 256) for dtype in (FP16, FP32)),
)
def gla_matches_reference(g_dtype: torch.dtype = FP32, **options: Any) -> None:
    inputs = gla_inputs(**options)
    assert_gradients_match(chunk_gla, chunk_gla_ref, inputs | {"g": inputs["g"].to(g_dtype)})


@lab.check(*(lab.full_size(decays=each) for each in (DECAYS[0], *DECAYS[2:])), lab.case(decays=DECAYS[3], T=66, K=64))
def tuned_gla_takes_any_decay(decays: tuple[float, ...], T: int = 200, K: int = 128) -> None:
    assert_gradients_match(chunk_gla, chunk_gla_ref, with_decays(gla_inputs((1, T, 1, K, K), BF16), decays))


@lab.check(lab.case(lengths=[33, 0, 2]))
def gla_passes_gradcheck(lengths: list[int]) -> None:
    lab.assert_gradcheck(chunk_gla, **gla_inputs((1, 35, 1, 3, 2), torch.float64, lengths))


@lab.check(lab.case(shape=(2, 36, 1, 8, 5)), lab.case(shape=(1, 70, 1, 4, 6), lengths=[0, 3, 65]))
def gla_runs_in_segments(**options: Any) -> None:
    def in_segments(q: Tensor, k: Tensor, v: Tensor, g: Tensor, initial_state: Tensor, **others: Any) -> Any:
        gla = Gla(k.shape[3] ** -0.5, keep_final=True, segment=32)
        return gla_by_chunks(q, k, v, g, initial_state, others["cu_seqlens"], gla)[:2]

    assert_gradients_match(in_segments, chunk_gla_ref, gla_inputs(**options))


@lab.check(
    lab.case(shape=(1, 5, 2, 8, 5), group=2),
    lab.case(shape=(1, 5, 1, 8, 8), state_v_first=True),
    lab.case(shape=(1, 5, 1, 4, 258)),
    lab.case(shape=(2, 5, 1, 4, 3), initial_state=None),
    *(lab.full_size(shape=(16, 5, 8, K, K), dtype=BF16, state_v_first=K == 128) for K in (64, 128, 256)),
)
def gla_decodes(**options: Any) -> None:
    inputs = gla_inputs(**options)
    g = inputs.pop("g")
    decode = in_pieces(fused_recurrent_gla, [1, 0, 4], ["q", "k", "v", "gk"], "initial_state")
    assert_gradients_match(decode, fused_recurrent_gla_ref, inputs | {"gk": g})
    assert_gradients_match(fused_recurrent_simple_gla, fused_recurrent_simple_gla_ref, inputs | {"g": g[..., -1]})


def feature_example(sample: lab.Sample) -> dict[str, Any]:
    group = sample.choose(1, 1, 2) if sample.H < 32 else 1
    arguments = attention_example(sample, group)
    logits = sample.tokens(group * sample.H, arguments["k"].shape[3])
    arguments["g"] = sample.adjusted(logits, lambda x: -x.sigmoid() / 8)
    if sample.choose(False, True):
        arguments |= {"initial_state": contiguous(turned(arguments["initial_state"], True)), "state_v_first": True}
    return arguments


@lab.example(chunk_gla, chunk_gla_ref, roundings=4, chunkwise=True)
def gla_example(sample: lab.Sample) -> dict[str, Any]:
    return feature_example(sample)


@lab.example(fused_recurrent_gla, fused_recurrent_gla_ref, roundings=4, stepwise=True, chunkwise=True)
def gla_steps_example(sample: lab.Sample) -> dict[str, Any]:
    return {"gk" if name == "g" else name: value for name, value in feature_example(sample).items()}


@lab.example(fused_recurrent_simple_gla, fused_recurrent_simple_gla_ref, roundings=4, stepwise=True, chunkwise=True)
def simple_gla_steps_example(sample: lab.Sample) -> dict[str, Any]:
    arguments = attention_example(sample)
    return arguments | {"g": sample.choose(arguments["g"], None)}


# %%
lab.run(gla_matches_reference, tuned_gla_takes_any_decay, gla_passes_gradcheck, gla_runs_in_segments, gla_decodes)

# %% [markdown]
# A kernel that gave all the features their mean decay would pass any test with a scalar one. It fails these.

# %%
example = gla_inputs((1, 20, 1, 8, 5))
mean = example["g"].mean(3, keepdim=True).expand_as(example["g"])
with lab.rejected():
    lab.assert_close(chunk_gla(**example | {"g": mean})[0], chunk_gla_ref(**example)[0])

# %% [markdown]
# ## Performance
#
# We time one sequence with 32 heads of 128. The decays are `logsigmoid(logit) / 16`, as in GLA's own layer.
# For forward and backward together, the floor is 14 passes, and we counted 38.


# %% tags=["checks"] module="recurrences.linear.gla.operators"
def gla_by_matrices(q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> Tensor:
    """The chunked form in PyTorch, as a reference that is quick enough for long sequences."""
    pieces = [each.transpose(1, 2).split(64, dim=2) for each in (q * q.shape[3] ** -0.5, k, v, g)]
    S, outputs = v.new_zeros(k.shape[3], v.shape[3]), []
    for q_c, k_c, v_c, g_c in zip(*pieces, strict=True):
        G, whole = g_c.cumsum(2), g_c.sum(2, keepdim=True)
        outputs.append((G.exp() * q_c) @ S + weights_by_halves(q_c, k_c, g_c) @ v_c)
        S = whole.exp().mT * S + ((whole - G).exp() * k_c).mT @ v_c
    return torch.cat(outputs, dim=2).transpose(1, 2)


@lab.check()
def gla_matrices_match_reference() -> None:
    q, k, v, g, *_ = gla_inputs((1, 70, 2, 8, 5), torch.float64).values()
    lab.assert_close(gla_by_matrices(q, k, v, g), chunk_gla_ref(q, k, v, g)[0])


LONG_VARIANTS: Any = {
    "packed sequences": {"packed": True},
    "an odd length": {"T": 8192 + 29},
    "ten times the length": {"T": 81920},
}


@lab.benchmark(
    "GLA, forward and backward, 1 × T × 32 × 128",
    sizes=[512, 2048, 8192, 32768],
    target=lab.FasterThan(1.5, "fla"),
    variants=LONG_VARIANTS,
)
def gla_speed(T: int = 8192, packed: bool = False) -> lab.Workload:
    q, k, v, logits = (lab.randn(1, T, 32, 128, dtype=BF16) for _ in range(4))
    inputs = {"q": q, "k": k, "v": v, "g": torch.nn.functional.logsigmoid(logits) / 16}
    inputs |= {"cu_seqlens": lab.bounds_of(lab.mixed_lengths(T))} if packed else {}
    peers = lab.installed_peer("fla.ops", "chunk_gla")
    return lab.Workload(chunk_gla, gla_by_matrices, inputs, 14 * v.nbytes, backward=True, peers=peers)


# %%
lab.run(gla_matrices_match_reference)
lab.show(gla_speed)

# %% [markdown]
# We take about half of fla's time and memory, but twice as long as our 38 passes would. The three chains are only a
# quarter of it. The rest is the levels, which run three times: for the weights in each pass, and for the gradients. So
# a decay for each feature costs arithmetic more than it costs bytes. Up to 2,048 tokens the time is the host's.

# %% [markdown]
# ## Takeaways
#
# - Decoding is bound by the state's traffic, so its kernel must take the state as it lies.
# - A backward pass that needs only the inputs can serve any forward pass.
#
# ## Exercises
#
# **1.** Write one step of decoding for states of 16 × 32, with a program for each of three heads. Update the state in
# place. As in RWKV-6, let the query read the state as it was *before* this token, with a scale of 1.


# %%
# The checker of exercise 1. Run it before the cell below.
@lab.exercise(hint="Read first. Then the decay scales the rows, and the write comes last.")
def one_gla_step(kernel):
    step = gla_inputs((1, 1, 3, 16, 32), scale=1)
    expected, state = chunk_gla_ref(**step), step["initial_state"].clone()
    output = lab.unwritten(1, 1, 3, 32)
    kernel[(3,)](step["q"], step["k"], step["v"], step["g"], state, output)
    lab.assert_close(output, torch.einsum("bthk,bhkv->bthv", step["q"], step["initial_state"]), name="o")
    lab.assert_close(state, expected[1], name="S")


# %% tags=["exercise"]
@jit
def my_gla_step_kernel(q_ptr, k_ptr, v_ptr, g_ptr, S_ptr, o_ptr):
    j = tl.program_id(0) * 32 + tl.arange(0, 32)
    # Load this head's state, read it with q, fade its rows, add the outer product, and store it.
    tl.store(o_ptr + j, tl.load(v_ptr + j))


one_gla_step.attempt(my_gla_step_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# With `i` counted among all the heads' rows, it indexes `q`, `k`, `g` and the state alike.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 1, in code
@jit
def gla_step_kernel(q_ptr, k_ptr, v_ptr, g_ptr, S_ptr, o_ptr):
    h = tl.program_id(0)
    i, j = h * 16 + tl.arange(0, 16)[:, None], tl.arange(0, 32)[None, :]
    S, v = tl.load(S_ptr + i * 32 + j), tl.load(v_ptr + h * 32 + j)
    tl.store(o_ptr + h * 32 + j, tl.sum(tl.load(q_ptr + i) * S, axis=0, keep_dims=True))
    tl.debug_barrier()  # two threads may hold the same element, and both must have loaded it
    tl.store(S_ptr + i * 32 + j, tl.exp(tl.load(g_ptr + i)) * S + tl.load(k_ptr + i) * v)


one_gla_step.verify(gla_step_kernel)

# %% [markdown]
# ## Sources
#
# - The functions' names and arguments are [fla's](https://github.com/fla-org/flash-linear-attention), and the
#   benchmark's decays are those of its `GatedLinearAttention` layer.
