# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Mamba-2, as models call it
#
# **Needs:** [Gradients for a group of heads](14_mamba2_backward.py).
#
# This chapter joins the last two chapters' kernels to PyTorch. They make one operator with two public faces:
# `mamba_chunk_scan_combined`, and `chunk_simple_gla` for grouped heads. Then it checks both, and times them.

# %%
import functools
import math
from typing import Any

import torch
import triton.language as tl
from IPython.display import Markdown
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP16, FP32, in_pieces
from fla_book.checks.recurrences.linear.backward import assert_gradients_match, attention_example, linear_attention
from fla_book.checks.recurrences.linear.forward import (
    DECAYS,
    attention_inputs,
    by_chunks,
    linear_chunk,
    speed_inputs,
    with_decays,
)
from fla_book.checks.recurrences.linear.ssd.reference import mamba_inputs
from fla_book.ops.common.arguments import require_heads
from fla_book.ops.common.varlen import clear_tail, count_sequences
from fla_book.ops.recurrences.arguments import default_scale, require_recurrence, require_scalars
from fla_book.ops.recurrences.driver import Outputs, allocate_entering, from_entering, run_chunks
from fla_book.ops.recurrences.linear.backward import Linear, by_three_runs
from fla_book.ops.recurrences.linear.forward import LinearInputs
from fla_book.ops.recurrences.linear.reference import chunk_simple_gla_ref
from fla_book.ops.recurrences.linear.ssd.backward import (
    allocate_summed,
    run_group_gradients,
    run_ssd_chains,
    run_step_gradients,
)
from fla_book.ops.recurrences.linear.ssd.chain import prepare_ssd
from fla_book.ops.recurrences.linear.ssd.factors import Ssd, SsdInputs, as_kernels_read
from fla_book.ops.recurrences.linear.ssd.reference import find_restarts, for_each_head, mamba_chunk_scan_combined_ref
from fla_book.ops.recurrences.states import allocate_outputs, returned_state, turned, upstream_of
from fla_book.ops.recurrences.windows import with_windows
from fla_book.runtime import (
    INDICES,
    Call,
    allocate_gradients,
    check_bounds,
    gather_ranks,
    group_of,
    is_traced,
    jit,
    operator,
    rank_and_count,
    require_flag,
    require_integer,
    require_number,
    require_sequences,
    require_shape,
    require_tensor,
    sliced,
    unless_empty,
)

# %% [markdown]
# ## The operator
#
# The forward pass fills the tables, and runs the chain. It saves only its inputs, since the tables are quick to make
# again.


# %% tags=["ops"] module="recurrences.linear.ssd.operators"
@operator
def ssd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    A: Tensor | None,
    dt_bias: Tensor | None,
    skip: Tensor | None,
    gate: Tensor | None,
    restarts: Tensor | None,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    options: Ssd,
) -> tuple[Tensor, Tensor, Tensor]:
    check_bounds(cu_seqlens, total=v.shape[1])
    o, final = allocate_outputs(k, v, cu_seqlens, options.keep_final)
    entering = allocate_entering(k, v, initial, options.group)
    if not is_traced(v):
        inputs = as_kernels_read(SsdInputs(q, k, v, g, A, dt_bias, skip, gate, restarts))
        chain, plan = prepare_ssd(inputs, cu_seqlens, options)
        run_chunks(chain, plan, initial=initial, into=Outputs(*unless_empty(o, final)), entering=entering)
        clear_tail(cu_seqlens, o)
    return o, final, entering


# %% [markdown]
# The gradients of the values, the gate and the initial state come from the chains alone. For any other, we keep the
# states, and run the last chapter's kernels for the pairs, the keys and the steps.


# %% tags=["ops"] module="recurrences.linear.ssd.operators"
@operator
def ssd_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    A: Tensor | None,
    dt_bias: Tensor | None,
    skip: Tensor | None,
    gate: Tensor | None,
    restarts: Tensor | None,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    dy: Tensor,
    dfinal: Tensor | None,
    wanted: list[bool],
    options: Ssd,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    results: Any = tuple(allocate_gradients([q, k, v, g, A, dt_bias, skip, gate, initial], wanted))
    if is_traced(v):
        return results
    *places, dinitial = unless_empty(*results)
    gradients = SsdInputs._make([*places, None])
    inputs = as_kernels_read(SsdInputs(q, k, v, g, A, dt_bias, skip, gate, restarts))
    chain, plan = prepare_ssd(inputs, cu_seqlens, options)
    dy, into = with_windows(dy.contiguous()), Outputs(o=gradients.v, final=dinitial)
    if all(each is None for each in gradients._replace(v=None, gate=None)):  # type: ignore[arg-type]
        run_ssd_chains(chain, plan, initial, dy, dfinal, into, states=None, dgate=gradients.gate)
    else:
        summed = allocate_summed(chain, plan, dy, gradients)
        into = into._replace(states=summed.dstates)
        do = run_ssd_chains(chain, plan, initial, dy, dfinal, into, states=summed.states, dgate=gradients.gate)
        run_group_gradients(chain, plan, summed._replace(do=do), gradients)
        if summed.shares is not None:
            run_step_gradients(inputs, chain.inputs.tables, summed.shares, gradients, plan, options)
    dq, dk, dv, dg, *_, dgate, _ = results
    clear_tail(cu_seqlens, dq, dk, dv, dg, dgate)
    return results


SSD_VARIABLES = "q", "k", "v", "g", "A", "dt_bias", "skip", "gate", "initial"
SSD_SAVED = *SsdInputs._fields, "initial", "cu_seqlens"


@ssd.backward(saving=[*SSD_SAVED, "entering"], outputs=["o", "final"], by_products=["entering"])
def ssd_gradients(call: Call, dy: Tensor | None, dfinal: Tensor | None) -> dict[str, Tensor]:
    upstream = upstream_of(call.v, dy, dfinal, call.options.keep_final)
    arguments: Any = *from_entering(call).values(*SSD_SAVED), *upstream, call.wants(*SSD_VARIABLES), call.options
    return dict(zip(SSD_VARIABLES, ssd_backward(*arguments), strict=True))


# %% [markdown]
# ## Mamba-2's function
#
# Here we take Mamba's letters again, so `B` is the keys, except as the first axis of a shape. The function's errors
# must speak of Mamba's arguments, so it tests them itself.


# %% tags=["ops"] module="recurrences.linear.ssd.operators"
def require_groups_of(B: Tensor, x: Tensor) -> None:
    """`x` ends in `[H, P]`, and `B` in `[G, N]`."""
    H, G = x.shape[-2], B.shape[-2]
    if (H % G if G and H else H + G) != 0:
        raise ValueError(f"B has {G} groups; expected a divisor of x's {H} heads")


def require_limits(dt_limit: Any) -> tuple[float, float]:
    if not isinstance(dt_limit, tuple | list) or len(dt_limit) != 2:
        raise TypeError(f"dt_limit is {dt_limit!r}; expected two numbers, the shortest step and the longest")
    shortest, longest = (
        each if isinstance(each, float) and abs(each) == math.inf else require_number("dt_limit", each)
        for each in dt_limit
    )
    if shortest > longest:
        raise ValueError(f"dt_limit is {dt_limit!r}; expected the shortest step first")
    return shortest, longest


def require_scan(inputs: SsdInputs, seq_idx: Tensor | None, initial: Tensor | None, cu_seqlens: Tensor | None) -> None:
    C, B, x, dt, A, dt_bias, D, z, _ = inputs
    require_tensor("x", x, "B T H P")
    require_sequences("x", x, cu_seqlens)
    H, P = x.shape[2:]
    require_shape("dt", dt, x.shape[:3], "one number for each token and head of x", x.device)
    require_shape("A", A, (H,), "one number for each head", x.device)
    require_heads("B", B, "B T G N", x.device)
    require_shape("B", B, (*x.shape[:2], *B.shape[2:]), "to match x", x.device)
    require_shape("C", C, B.shape, "like B", x.device)
    require_groups_of(B, x)
    if D is not None:
        require_shape("D", D, (H,), "one number for each head, or for each of its features", x.device, also=(H, P))
    if z is not None:
        require_shape("z", z, x.shape, "like x", x.device)
    if dt_bias is not None:
        require_shape("dt_bias", dt_bias, (H,), "one number for each head", x.device)
    if initial is not None:
        shape = count_sequences(x, cu_seqlens), H, P, B.shape[3]
        require_shape("initial_states", initial, shape, "which is [sequences, H, P, N]", x.device)
    if seq_idx is not None:
        require_tensor("seq_idx", seq_idx, "B T", dtypes=INDICES, device=x.device)
        if seq_idx.shape != x.shape[:2]:
            raise ValueError(f"seq_idx has shape {list(seq_idx.shape)}; expected {list(x.shape[:2])}, to match x")


# %% [markdown]
# The next cell finds the restarts on [several devices](../6_models/09_context_parallelism.py), where the token before
# a slice's first is another rank's. You can skip it until then.


# %% fold="The restarts in a rank's slice" tags=["ops"] module="recurrences.linear.ssd.operators"
@operator
def restarts_in_slice(seq_idx: Tensor, cu_seqlens: Tensor | None, group: str) -> Tensor:
    (rank, _), lasts = rank_and_count(group), gather_ranks(seq_idx[:, -1:], group)
    if rank == 0:
        restarts = find_restarts(seq_idx, cu_seqlens)
    else:
        beginnings = None if cu_seqlens is None else cu_seqlens[1:] + 1  # the first sequence began on another rank
        restarts = find_restarts(torch.cat([lasts[rank - 1], seq_idx], dim=1), beginnings)[:, 1:]
    return restarts.clone(memory_format=torch.contiguous_format)


# %% [markdown]
# The rest only renames the arguments, as in [the duality](12_mamba2.py#The-duality), and transposes the states.


# %% tags=["api"] module="recurrences.linear.ssd.operators"
@sliced("x", initial="initial_states", keep_final="return_final_states")
def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    *,
    process_group: Any = None,
) -> Any:
    """Mamba-2's scan, by chunks: for each token `S ← exp(Δ A) S + Δ x Bᵀ`, and then `y = (S C + D x) · silu(z)`.

    `x`, `B`, `C` and `z` may be slices of projections, and are then read with no copy.

    Args:
        x: `[B, T, H, P]`.
        dt: `[B, T, H]`. The step size Δ is `dt + dt_bias`, through the softplus if asked, and then clamped.
        A: `[H]`, from 0 to −inf.
        B: `[B, T, G, N]`, with N at most 256. So is `C`. Both are rounded to the dtype of `x`.
            Each of the G groups serves `H / G` neighbouring heads.
        chunk_size: It has no effect.
        D: `[H]` or `[H, P]`. None stands for zeros.
        z: Shaped like `x`. None means no gate.
        dt_bias: `[H]`. None stands for zeros.
        initial_states: `[sequences, H, P, N]`, with one for each row, or each sequence of `cu_seqlens`.
            None stands for zeros.
        seq_idx: `[B, T]` integers. The state is emptied wherever they change. Without `cu_seqlens`, that includes a
            row's first token unless its number is 0.
        cu_seqlens: The bounds of packed sequences. The batch then has one row.
        dt_softplus: Apply the softplus.
        dt_limit: The shortest step and the longest.
        return_final_states: Also return the state after each row, or each sequence of `cu_seqlens`.
        process_group: Each of its ranks passes an equal slice of the T axis, in order. `cu_seqlens` and both states
            describe the whole.

    Returns:
        The output, like `x`, or a tuple of that and the final states. Those are float32, or float64 if `x` is.
    """
    require_scan(SsdInputs(C, B, x, dt, A, dt_bias, D, z), seq_idx, initial_states, cu_seqlens)
    require_integer("chunk_size", chunk_size, at_least=1)
    require_flag("dt_softplus", dt_softplus)
    require_flag("return_final_states", return_final_states)
    options = Ssd(1.0, return_final_states, dt_softplus, *require_limits(dt_limit), group=group_of(process_group))
    if seq_idx is not None and options.group is not None:
        restarts: Tensor | None = restarts_in_slice(seq_idx, cu_seqlens, options.group)
    else:
        restarts = None if seq_idx is None else find_restarts(seq_idx, cu_seqlens)
    inputs = SsdInputs(C.to(x.dtype), B.to(x.dtype), x, dt, A, dt_bias, D, z, restarts)
    y, final, _ = ssd(*inputs, turned(initial_states, True), cu_seqlens, options)
    return (y, returned_state(final, True, v_first=True)) if return_final_states else y


# %% [markdown]
# ## Linear attention, with groups
#
# With no `A`, the same operator is linear attention. We call it when heads share their keys. When they do not, we stay
# with [three runs of the plain kernel](07_linear_attention_backward.py#Three-runs-of-the-forward-kernel).


# %% tags=["api"] module="recurrences.linear.ssd.operators"
@sliced("v")
def chunk_simple_gla(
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
    process_group: Any = None,
) -> tuple[Tensor, Tensor | None]:
    """Linear attention, by chunks: for each token `S ← exp(g) S + k vᵀ`, and then `o = scale · qᵀS`.

    Args:
        q: `[B, T, H / group, K]`, with K at most 256. So is `k`. Both are rounded to the dtype of `v`.
            Each head serves a group of neighbouring heads of `v`, which is often just one.
        v: `[B, T, H, V]`.
        g: `[B, T, H]`, the natural logarithm of the decay factor, from 0 to −inf. None means no decay.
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
    if g is not None:
        require_scalars(v, g=g)
    require_flag("output_final_state", output_final_state)
    scale, initial = default_scale(scale, q.shape[3]), turned(initial_state, state_v_first)
    ranks = group_of(process_group)
    if k.shape[2] == v.shape[2]:
        options = Linear(scale, output_final_state, group=ranks)
        o, final = by_three_runs(LinearInputs(q, k, v, g), initial, cu_seqlens, options)
    else:
        inputs = SsdInputs(q.to(v.dtype), k.to(v.dtype), v, g)
        o, final, _ = ssd(*inputs, initial, cu_seqlens, Ssd(scale, output_final_state, group=ranks))
    return o, returned_state(final, output_final_state, state_v_first)


# %% [markdown]
# ## Checks
#
# Every case compares all the gradients with the float64 recurrence. The full-size cases take each tuned tile, and give
# every optional tensor to the tile that Nemotron-H uses.

# %% tags=["checks"] module="recurrences.linear.ssd.operators"
EVERYTHING = "DP z initial_states seq_idx"


@lab.check(
    lab.case(shape=(2, 36, 3, 5, 1, 7), has=EVERYTHING, dt_limit=(0.05, 0.3)),
    lab.case(shape=(1, 40, 2, 18, 2, 40), lengths=[0, 33, 3], has="D initial_states seq_idx"),
    lab.case(shape=(1, 70, 6, 80, 1, 128), dtype=BF16),
    lab.case(shape=(1, 20, 18, 16, 1, 16), dtype=FP16, has="z", dt_softplus=False, return_final_states=False),
    lab.case(shape=(1, 40, 6, 16, 1, 16), dtype=FP16, has="initial_states"),
    lab.full_size(shape=(1, 2100, 32, 64, 2, 128), dtype=BF16, has="D", return_final_states=False),
    lab.full_size(shape=(1, 400, 32, 64, 2, 128), dtype=BF16, has=EVERYTHING, lengths=[130, 0, 270]),
    lab.full_size(shape=(1, 8200, 8, 64, 1, 128), dtype=BF16),
    *(lab.full_size(shape=(2, 200, 24, P, 2, N), dtype=BF16) for P in (64, 80, 128, 256) for N in (64, 128, 256)),
    lab.full_size(shape=(2, 200, 24, 64, 1, 64), dtype=FP16, has="D z initial_states"),
    *(lab.full_size(shape=(2, 200, 24, P, 1, N), dtype=FP16) for P, N in ((64, 128), (128, 64), (128, 128))),
)
def mamba2_matches_reference(
    shape: tuple[int, ...],
    dtype: torch.dtype = FP32,
    lengths: list[int] | None = None,
    has: str = "D initial_states",
    **changes: Any,
) -> None:
    inputs = mamba_inputs(shape, dtype, lengths, has) | changes
    if not inputs["dt_softplus"]:
        inputs["dt_bias"] = None
    assert_gradients_match(mamba_chunk_scan_combined, mamba_chunk_scan_combined_ref, inputs)


# %% [markdown]
# With a strong decay, the gradient of $A$ is tiny, and any cancellation would swamp it. So each rate gets a case of its
# own. Every fifth step is 30 times as long, or zero. The other checks feed a sequence in several calls, try linear
# attention with groups, and make the driver cut segments.


# %% tags=["checks"] module="recurrences.linear.ssd.operators"
@lab.check(
    lab.case(A=-5, odd_step=0),
    lab.case(A=-27, odd_step=30),
    lab.case(A=-math.inf, odd_step=30),
    lab.case(A=-math.inf, odd_step=0),
)
def mamba2_takes_any_decay(A: float, odd_step: float) -> None:
    inputs = mamba_inputs((1, 40, 2, 5, 1, 7))
    inputs.update(dt_softplus=False, dt_bias=None, dt_limit=(-math.inf, 99))
    inputs["A"].fill_(A)
    inputs["dt"].fill_(1)[:, 2::5] = odd_step
    assert_gradients_match(mamba_chunk_scan_combined, mamba_chunk_scan_combined_ref, inputs)


@lab.check()
def a_step_on_its_limit_has_a_gradient() -> None:
    inputs = mamba_inputs((1, 40, 2, 5, 1, 7))
    inputs.update(dt_softplus=False, dt_bias=None, dt_limit=(0, 1))
    inputs["dt"].fill_(1)[:, ::2] = 0
    assert_gradients_match(mamba_chunk_scan_combined, mamba_chunk_scan_combined_ref, inputs)


@lab.check()
def mamba2_streams() -> None:
    streamed = in_pieces(mamba_chunk_scan_combined, [33, 1, 0, 6], ["x", "dt", "B", "C"], "initial_states")
    assert_gradients_match(streamed, mamba_chunk_scan_combined_ref, mamba_inputs((1, 40, 2, 5, 1, 7)))


def grouped_inputs(shape: tuple[int, ...], group: int, **options: Any) -> dict[str, Any]:
    inputs = attention_inputs(shape, **options)
    return inputs | {name: inputs[name][:, :, : shape[2] // group] for name in ("q", "k")}


@lab.check(
    lab.case(shape=(1, 40, 4, 8, 5), decays=DECAYS[3], lengths=[0, 37, 3]),
    lab.case(shape=(1, 5, 2, 3, 258), decays=None),
    lab.full_size(shape=(2, 200, 16, 128, 128), decays=DECAYS[4], dtype=BF16),
)
def grouped_linear_matches_reference(shape: tuple[int, ...], decays: Any, **options: Any) -> None:
    inputs = grouped_inputs(shape, group=2, **options)
    inputs = inputs | {"g": None} if decays is None else with_decays(inputs, decays)
    assert_gradients_match(chunk_simple_gla, chunk_simple_gla_ref, inputs)


@lab.check()
def ssd_runs_in_segments() -> None:
    def in_segments(q: Tensor, k: Tensor, v: Tensor, g: Tensor, initial_state: Tensor, **others: Any) -> Any:
        return ssd(*SsdInputs(q, k, v, g), initial_state, others["cu_seqlens"], Ssd(8**-0.5, True, segment=32))[:2]

    assert_gradients_match(in_segments, chunk_simple_gla_ref, grouped_inputs((2, 40, 2, 8, 5), group=2))


# %%
lab.run(
    mamba2_matches_reference,
    mamba2_takes_any_decay,
    a_step_on_its_limit_has_a_gradient,
    mamba2_streams,
    grouped_linear_matches_reference,
    ssd_runs_in_segments,
)

# %% [markdown]
# A group's heads are neighbours. Dealing them out in turn would be just as natural, and with one group nothing would
# show the difference.

# %%
example = mamba_inputs((1, 5, 4, 3, 2, 7))
dealt = example | {name: example[name].repeat(1, 1, 2, 1) for name in ("B", "C")}
with lab.rejected():
    lab.assert_close(mamba_chunk_scan_combined(**dealt)[0], mamba_chunk_scan_combined_ref(**example)[0])

# %% [markdown]
# The contract's examples choose among the options.


# %% tags=["checks"] module="recurrences.linear.ssd.operators"
@lab.example(chunk_simple_gla, chunk_simple_gla_ref, roundings=4, chunkwise=True)
def linear_example(sample: lab.Sample) -> dict[str, Any]:
    arguments = attention_example(sample, group=sample.choose(1, 1, 2) if sample.H < 32 else 1)
    return arguments | {"g": sample.choose(None, arguments["g"])}


@lab.example(mamba_chunk_scan_combined, mamba_chunk_scan_combined_ref, roundings=4, chunkwise=True)
def mamba2_example(sample: lab.Sample) -> dict[str, Any]:
    is_narrow = sample.dtype.itemsize == 2  # then a few heads' or features' sums could all cancel by chance
    group, size = 8 if is_narrow else sample.choose(1, 2), max(sample.D, 16) if is_narrow and sample.D else sample.D
    G, H = (sample.H, group * sample.H) if sample.H < 16 else (sample.H // 8, sample.H)
    N, P = sample.choose((size, size), (size, size // 2 + 1), (size // 2, size)) if sample.H < 32 else (size, size)
    arguments: dict[str, Any] = {"x": sample.tokens(H, P), "dt": sample.tokens(H)}
    arguments |= {"A": sample.adjusted(sample.parameter(H), lambda x: -x.sigmoid() / 4), "chunk_size": 256}
    arguments |= {"B": sample.tokens(G, N), "C": sample.tokens(G, N), "dt_softplus": sample.choose(True, True, False)}
    optional = {
        "D": sample.choose(sample.parameter(H), sample.parameter(H, P)),
        "z": sample.tokens(H, P),
        "dt_bias": sample.parameter(H),
        "initial_states": sample.per_sequence(H, P, N),
        "seq_idx": (sample.tokens() > 1.5).cumsum(1),
    }
    arguments |= {name: sample.choose(None, value) for name, value in optional.items()}
    arguments |= {"dt_limit": sample.choose((0.0, math.inf), (0.1, 2.0)), "cu_seqlens": sample.cu_seqlens()}
    return arguments | {"return_final_states": sample.choose(False, True)}


# %% [markdown]
# ## Performance
#
# The workload is a layer of Nemotron-H: 128 heads of 64, in 8 groups, with states of 128. Its rates and steps are those
# of an untrained model. The reference takes long chunks in PyTorch, and makes each again in its backward pass, so that
# it fits on the GPU in `float64`.


# %% fold="The workload, and its reference" tags=["checks"] module="recurrences.linear.ssd.operators"
def mamba2_by_matrices(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, **others: Any) -> Tensor:
    def chunk(S: Tensor, x: Tensor, step: Tensor, B: Tensor, C: Tensor) -> tuple[Tensor, Tensor]:
        x, step, B, C = (each.transpose(1, 2) for each in (x, step, for_each_head(B, len(A)), for_each_head(C, len(A))))
        o, S = linear_chunk(S, C, B, step * x, step * A[:, None, None])
        return (o + D[:, None, None] * x).transpose(1, 2), S

    step = nn.functional.softplus(dt + others["dt_bias"])[..., None]
    S, outputs = x.new_zeros(B.shape[3], x.shape[3]), []
    for pieces in zip(*(each.split(256, dim=1) for each in (x, step, B, C)), strict=True):
        y, S = checkpoint(chunk, S, *pieces, use_reentrant=False)
        outputs.append(y)
    return torch.cat(outputs, dim=1)


@lab.check()
def mamba2_matrices_match_reference() -> None:
    inputs = mamba_inputs((1, 260, 4, 3, 2, 5), torch.float64, has="D")
    lab.assert_close(mamba2_by_matrices(**inputs), mamba_chunk_scan_combined_ref(**inputs)[0])


def mamba2_workload(
    backward: bool, T: int, packed: bool = False, has: str = "D", dtype: torch.dtype = BF16, H: int = 128, G: int = 8
) -> lab.Workload:
    inputs = mamba_inputs((1, T, H, 64, G, 128), dtype, lab.mixed_lengths(T) if packed else None, has)
    steps = 10 ** (-1 - 2 * torch.rand(H, device=lab.DEVICE))
    inputs |= {"A": -1 - 15 * torch.rand_like(steps), "dt_bias": steps.expm1().log(), "return_final_states": False}
    x, keys = inputs["x"].nbytes, sum(inputs[name].nbytes for name in ("B", "C", "dt"))
    gate = x if "z" in inputs else 0
    least_bytes = 5 * x + 3 * (keys + gate) if backward else 2 * x + keys + gate
    peers = lab.installed_peer("mamba_ssm.ops.triton.ssd_combined", "mamba_chunk_scan_combined")
    return lab.Workload(mamba_chunk_scan_combined, mamba2_by_matrices, inputs, least_bytes, 0, backward, peers)


MAMBA_VARIANTS: Any = {
    "packed sequences": {"packed": True},
    "documents by seq_idx": {"has": "D seq_idx"},
    "a gate": {"has": "D z"},
    "float16": {"dtype": FP16},
    "24 heads in one group": {"H": 24, "G": 1},
    "an odd length": {"T": 32768 + 29},
    "ten times the length": {"T": 327680},
}


# %% tags=["checks"] module="recurrences.linear.ssd.operators"
@lab.benchmark(
    "Mamba-2, forward, 1 × T × 128 × 64",
    sizes=[2048, 8192, 32768],
    target=lab.FasterThan(2.5, "mamba_ssm"),
    variants=MAMBA_VARIANTS,
)
def mamba2_forward_speed(T: int = 32768, **variant: Any) -> lab.Workload:
    return mamba2_workload(False, T, **variant)


# %%
lab.run(mamba2_matrices_match_reference)
lab.show(mamba2_forward_speed)

# %% [markdown]
# Mamba's library writes every chunk's state to memory, passes over those to carry them along, and reads them again for
# the outputs. Our chain keeps its state in registers. It is still at about twice the floor, because an SM has only one
# chain, and nothing else to do while a link waits. The table takes about a ninth of the time. A gate puts a sigmoid
# into every link, and `float16` the search for its units, and each of those shows.


# %% tags=["checks"] module="recurrences.linear.ssd.operators"
@lab.benchmark(
    "Mamba-2, forward and backward, 1 × T × 128 × 64",
    sizes=[2048, 8192, 32768],
    target=lab.FasterThan(2.2, "mamba_ssm", memory_ratio=1),
    variants=MAMBA_VARIANTS,
)
def mamba2_speed(T: int = 32768, **variant: Any) -> lab.Workload:
    return mamba2_workload(True, T, **variant)


# %%
lab.show(mamba2_speed)

# %% [markdown]
# Here the kept states set the time. The floor has five passes over $x$, and we
# [counted 17](14_mamba2_backward.py#The-cost), of which the states are 8. In `float16` they are kept as `float32`,
# which makes 25. A gate adds a kernel, and the two chains can no longer run at once. With 24 heads, the chains would
# leave most SMs idle, so the driver cuts the sequence into segments, and each chain runs twice.
#
# The kept states also set the memory, and there Mamba's library needs a fifth less. It keeps a state for every 256
# tokens, where we keep one for every 64.
#
# Speeds differ between versions of Triton, so we time both again on the oldest that we support.


# %% tags=["checks"] module="recurrences.linear.ssd.operators"
@lab.experiment("Mamba-2 on the oldest Triton")
def mamba2_on_the_oldest() -> dict[str, Any]:
    return lab.headlines(mamba2_forward_speed, mamba2_speed)


# %%
Markdown(lab.beside_records(mamba2_on_the_oldest))

# %% [markdown]
# The last workload is linear attention in which four heads share their keys. The alternative is to copy the keys for
# each head, and to use [three runs of the plain kernel](07_linear_attention_backward.py).


# %% tags=["checks"] module="recurrences.linear.ssd.operators"
def with_copied_keys(function: Any, q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> Any:
    return function(for_each_head(q, v.shape[2]), for_each_head(k, v.shape[2]), v, g)


@lab.benchmark(
    "Linear attention with a decay and 4 heads of keys, forward and backward, 8 × T × 16 × 128",
    sizes=[1024, 4096],
    variants={"no groups": {"G": 16}},
)
def grouped_linear_speed(T: int = 4096, G: int = 4) -> lab.Workload:
    inputs = speed_inputs(T, packed=False, gated=True)
    inputs |= {name: inputs[name][:, :, :G].contiguous() for name in ("q", "k")}
    reference = functools.partial(with_copied_keys, functools.partial(by_chunks, linear_chunk))
    others = {"three runs, on copies of the keys": functools.partial(with_copied_keys, linear_attention)}
    least_bytes = 5 * inputs["v"].nbytes + 6 * inputs["k"].nbytes
    return lab.Workload(chunk_simple_gla, reference, inputs, least_bytes, backward=True, alternatives=others)


# %%
lab.show(grouped_linear_speed)

# %% [markdown]
# The copies cost passes of their own, and so do their gradients. With no groups the two ways take about the same
# time, and the three runs need less memory, so `chunk_simple_gla` stays with those.
#
# ## Takeaways
#
# - One operator can serve two libraries' functions. Each checks its own arguments, and renames them.
# - Keep only the inputs, if all else is quick to make again.
#
# ## Exercises
#
# **1.** A row packs a hundred documents, and one of them holds a NaN. What happens to the others with `cu_seqlens`, and
# with `seq_idx`?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# With `cu_seqlens` each has its own windows and state, and the others never see it. With `seq_idx` the row is one
# sequence, whose state is multiplied by zero at each boundary, and zero times NaN is NaN. So a NaN that enters the
# state reaches every later document. To give each document its own programs, the host would have to wait, and ask the
# GPU how many there are.
#
# </details>
#
# **2.** Write a kernel that turns Mamba's arguments into linear attention's decays. One program takes a row of 16
# tokens and 4 heads. `dt` and `g` are `[16, 4]`, `A` is `[4]`, and `seq_idx` is `[16]`. There is no softplus and no
# bias, and `dt_limit` is 0.1 to 2.


# %%
# The checker of exercise 2. Run it before the cell below.
@lab.exercise(hint="Load seq_idx twice, the second time one token earlier. Before the first token, it is 0.")
def mambas_decays(kernel):
    dt, A, g = 2 * lab.randn(16, 4), -lab.randn(4).sigmoid(), lab.unwritten(16, 4)
    seq_idx = (torch.arange(16, device=lab.DEVICE) + 6) // 6
    kernel[(1,)](dt, A, seq_idx, g)
    goes_on = find_restarts(seq_idx[None], None).T == 0
    lab.assert_close(g.exp(), goes_on * (dt.clamp(0.1, 2) * A).exp(), name="exp(g)")


# %% tags=["exercise"]
@jit
def my_decays_kernel(dt_ptr, A_ptr, seq_idx_ptr, g_ptr):
    t, h = tl.arange(0, 16)[:, None], tl.arange(0, 4)[None, :]
    # Clamp the step, multiply by A, and put minus infinity where a document starts.
    tl.store(g_ptr + t * 4 + h, tl.load(dt_ptr + t * 4 + h))


mambas_decays.attempt(my_decays_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# This row does not start in document 0, so even its first token empties the state.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 2, in code
@jit
def decays_kernel(dt_ptr, A_ptr, seq_idx_ptr, g_ptr):
    t, h = tl.arange(0, 16)[:, None], tl.arange(0, 4)[None, :]
    g = tl.clamp(tl.load(dt_ptr + t * 4 + h), 0.1, 2.0) * tl.load(A_ptr + h)
    restarts = tl.load(seq_idx_ptr + t) != tl.load(seq_idx_ptr + t - 1, mask=t > 0, other=0)
    tl.store(g_ptr + t * 4 + h, tl.where(restarts, -float("inf"), g))


mambas_decays.verify(decays_kernel)

# %% [markdown]
# ## Sources
#
# - `mamba_chunk_scan_combined` has the name and arguments of [mamba_ssm's](https://github.com/state-spaces/mamba), and
#   the benchmark's rates and steps are those with which its `Mamba2` layer starts.
# - `chunk_simple_gla` has those of [fla's](https://github.com/fla-org/flash-linear-attention).
