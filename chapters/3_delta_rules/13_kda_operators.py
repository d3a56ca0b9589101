# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # KDA, as models call it
#
# **Needs:** [KDA's backward pass](12_kda_backward.py); [Decoding with the delta rule](09_delta_decoding.py).
#
# This chapter joins KDA's kernels to PyTorch, as `chunk_kda` for training and `fused_recurrent_kda` for decoding. Then
# it checks them on every shape that we ship, and times them.

# %%
from typing import Any, NamedTuple

import torch
import triton.language as tl
from IPython.display import Markdown
from torch import Tensor

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP16, FP32, in_pieces
from fla_book.checks.recurrences.delta.chunk import with_reflections
from fla_book.checks.recurrences.delta.kda.wy import kda_chunk, kda_inputs
from fla_book.checks.recurrences.linear.backward import assert_gradients_match
from fla_book.checks.recurrences.linear.forward import DECAYS, with_decays
from fla_book.checks.recurrences.linear.gla.operators import FEATURE_HEADS, LONG_VARIANTS, feature_example, gla_speed
from fla_book.ops.common.l2norm import l2norm_ref
from fla_book.ops.common.memory import load, slot_and_channels
from fla_book.ops.common.pools import has_pool
from fla_book.ops.common.varlen import clear_tail, count_sequences, sequence_bounds
from fla_book.ops.recurrences.arguments import default_scale, require_recurrence, require_scalars
from fla_book.ops.recurrences.delta.gates import DeltaInputs
from fla_book.ops.recurrences.delta.kda.backward import kda_backward
from fla_book.ops.recurrences.delta.kda.chain import kda_by_tokens, run_kda
from fla_book.ops.recurrences.delta.kda.reference import chunk_kda_ref, kda_gate
from fla_book.ops.recurrences.delta.kda.wy import Kda, kda_tensors
from fla_book.ops.recurrences.delta.wy import NORM_EPS, group_size
from fla_book.ops.recurrences.driver import Outputs, from_entering
from fla_book.ops.recurrences.halves import require_decays
from fla_book.ops.recurrences.states import (
    StepStates,
    into_pool,
    leave_state,
    own_states,
    pooled_states,
    require_state_pool,
    returned_state,
    state_tile,
    turned,
    upstream_of,
)
from fla_book.ops.recurrences.windows import span_of
from fla_book.runtime import (
    Call,
    accumulator,
    cdiv,
    check_bounds,
    contiguous,
    group_of,
    in_dtype_of,
    is_traced,
    jit,
    next_power_of_2,
    operator,
    pool_operator,
    require_flags,
    require_number,
    require_shape,
    sliced,
    unless_empty,
)

# %% [markdown]
# ## By chunks
#
# The forward operator saves all that its chain read, as by-products. With heads of 128, that is a little over four
# tensors like $v$. So the backward pass need not run the WY kernel again.


# %% tags=["ops"] module="recurrences.delta.kda.operators"
@operator
def kda_by_chunks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    options: Kda,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    return run_kda(DeltaInputs(q, k, v, g, beta, A_log, dt_bias), initial, cu_seqlens, options)


KDA_INPUTS = *DeltaInputs._fields, "initial"
KDA_RESULTS = "fq", "fk", "zk", "X", "W", "tau", "factors"


def kda_gradients(call: Call, saved: list[Any], do: Tensor | None, dfinal: Tensor | None) -> dict[str, Tensor]:
    v_first = call.options.v_first
    upstream = upstream_of(call.v, do, turned(dfinal, v_first), call.options.keep_final)
    inputs = *call.values(*DeltaInputs._fields), turned(call.initial, v_first), call.cu_seqlens
    arguments: Any = *inputs, *saved, *upstream, call.wants(*KDA_INPUTS), call.options
    *gradients, dinitial = kda_backward(*arguments)
    return dict(zip(KDA_INPUTS, [*gradients, turned(dinitial, v_first)], strict=True))


@kda_by_chunks.backward(
    saving=[*KDA_INPUTS, "cu_seqlens", *KDA_RESULTS, "entering"],
    outputs=["o", "final"],
    by_products=[*KDA_RESULTS, "entering"],
)
def kda_chunk_gradients(call: Call, do: Tensor | None, dfinal: Tensor | None) -> dict[str, Tensor]:
    return kda_gradients(from_entering(call), call.values(*KDA_RESULTS), do, dfinal)


# %% [markdown]
# ## Token by token
#
# The chain's slow path is already a recurrent form. For decoding, it only needs a kernel that loads the state, in
# either layout, and stores it again. The state may be a row of
# [a server's pool](../2_linear_attention/10_gla_operators.py#Where-the-states-are).


# %% tags=["ops"] module="recurrences.delta.kda.operators"
@jit(do_not_specialize=["given", "T"])
def kda_recurrent_kernel(
    tensors: tl.tuple,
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
    V_FIRST: tl.constexpr,
    ACC: tl.constexpr,
    EPS: tl.constexpr,
    TOP: tl.constexpr,
    LOWER: tl.constexpr,
) -> None:
    head, j = slot_and_channels(V, BV)
    n, h, i = head // H, head % H, tl.arange(0, BK)
    first, stop = sequence_bounds(cu_seqlens, n, T)
    state, inside = state_tile(head, j, i, V, K)
    if not V_FIRST:
        state = (head * K + i[None, :]) * V + j[:, None]
    if pool is not None:
        state, inside, stop = into_pool(pool, (state, inside), outputs.o, head, j, first, stop, H, K, V)
    St, span = load(initial_ptr, state, inside & (n < given), ACC), span_of(first, stop, 1)
    St = kda_by_tokens(St, tensors, outputs, span, h, j, scale, EPS, TOP, LOWER, GROUP, H, K, V, STAGES=3)
    leave_state(outputs.final, pool, state, St, inside)


def run_kda_steps(inputs: DeltaInputs, states: StepStates, cu_seqlens: Tensor | None, options: Kda) -> Tensor:
    k, v = inputs.k, inputs.v
    N, (B, T, H, V), K = count_sequences(v, cu_seqlens), v.shape, k.shape[3]
    check_bounds(cu_seqlens, total=T)
    o = v.new_empty(B, T, H, V)
    if not is_traced(v):
        outputs, BK = Outputs(*unless_empty(o, states.final)), next_power_of_2(K)
        BV = min(next_power_of_2(V), 4096 // BK)
        pointers = kda_tensors(inputs), states.initial, outputs, states.pool, contiguous(cu_seqlens)
        sizes = group_size(k, v), H, K, V, BK, BV
        gates = NORM_EPS if options.normalise else None, options.beta_top, options.lower_bound
        choices = options.v_first, accumulator(v.dtype), *gates
        grid = (N * H * cdiv(V, BV),)
        kda_recurrent_kernel[grid](*pointers, options.scale, states.given, T, *sizes, *choices, num_warps=2)
        clear_tail(cu_seqlens, o)
    return o


# %% fold="Its operator" tags=["ops"] module="recurrences.delta.kda.operators"
@operator
def kda_by_steps(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    options: Kda,
) -> tuple[Tensor, Tensor]:
    states = own_states(k, v, initial, cu_seqlens, options.keep_final, options.v_first)
    return run_kda_steps(DeltaInputs(q, k, v, g, beta, A_log, dt_bias), states, cu_seqlens, options), states.final


@pool_operator
def kda_in_pool(
    inputs: list[Tensor | None], pool: Tensor, indices: Tensor, cu_seqlens: Tensor | None, options: Kda
) -> Tensor:
    return run_kda_steps(DeltaInputs._make(inputs), pooled_states(pool, indices), cu_seqlens, options)


@kda_by_steps.backward(saving=[*KDA_INPUTS, "cu_seqlens"], outputs=["o", "final"])
def kda_step_gradients(call: Call, do: Tensor | None, dfinal: Tensor | None) -> dict[str, Tensor]:
    return kda_gradients(call, [None] * len(KDA_RESULTS), do, dfinal)


# %% [markdown]
# ## The public functions
#
# As before, we refuse a parameter that would be silently ignored. `lower_bound` is the exception. Models that apply the
# gate themselves still pass it, as a description of their decays. It is never a clamp.


# %% fold="From the arguments to the options" tags=["ops"] module="recurrences.delta.kda.operators"
class KdaFlags(NamedTuple):
    output_final_state: bool
    use_qk_l2norm_in_kernel: bool
    use_gate_in_kernel: bool
    use_beta_sigmoid_in_kernel: bool
    allow_neg_eigval: bool
    state_v_first: bool


def require_kda_gates(inputs: Any, lower_bound: float | None, flags: KdaFlags) -> None:
    _, k, v, g, beta, A_log, dt_bias = inputs
    require_decays("g", g, k, v)
    require_scalars(v, beta=beta)
    if flags.allow_neg_eigval and not flags.use_beta_sigmoid_in_kernel:
        raise ValueError("allow_neg_eigval is True; expected use_beta_sigmoid_in_kernel=True with it")
    for name, parameter in (("A_log", A_log), ("dt_bias", dt_bias)):
        if parameter is not None and not flags.use_gate_in_kernel:
            raise ValueError(f"{name} is given; expected use_gate_in_kernel=True with it")
    _, _, H, K = g.shape
    if A_log is not None:
        require_shape("A_log", A_log, (H,), "one number for each head of v", v.device, also=(1, 1, H, 1))
    if dt_bias is not None:
        require_shape("dt_bias", dt_bias, (H * K,), "one number for each head and feature of g", v.device, also=(H, K))
    if lower_bound is not None and require_number("lower_bound", lower_bound) >= 0:
        raise ValueError(f"lower_bound is {lower_bound}; expected a number below 0")


def checked_kda(
    inputs: DeltaInputs,
    scale: float | None,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    lower_bound: float | None,
    flags: KdaFlags,
    group: str | None = None,
) -> tuple[Any, Kda]:
    """The inputs as the operators take them, and the options."""
    require_flags(flags)
    q, k, v, g, beta, A_log, dt_bias = inputs
    require_recurrence({"q": q, "k": k}, v, initial, cu_seqlens, grouped=True, v_first=flags.state_v_first)
    require_kda_gates(inputs, lower_bound, flags)
    if flags.use_gate_in_kernel and A_log is None:
        A_log = v.new_zeros(v.shape[2])
    A_log, dt_bias = None if A_log is None else A_log.flatten(), None if dt_bias is None else dt_bias.flatten()
    is_bounded = flags.use_gate_in_kernel and lower_bound is not None
    options = Kda(
        default_scale(scale, q.shape[3]),
        normalise=flags.use_qk_l2norm_in_kernel,
        keep_final=flags.output_final_state,
        beta_top=2 if flags.allow_neg_eigval else 1 if flags.use_beta_sigmoid_in_kernel else 0,
        lower_bound=require_number("lower_bound", lower_bound) if is_bounded else None,
        group=group,
    )
    return (*in_dtype_of(v, q, k), v, g, beta, A_log, dt_bias), options


# %% tags=["api"] module="recurrences.delta.kda.operators"
@sliced("v")
def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    process_group: Any = None,
) -> tuple[Tensor, Tensor | None]:
    """Kimi Delta Attention, by chunks: `S ← diag(exp g) S`, then `S ← S + beta k (v − Sᵀk)ᵀ`, and `o = scale · qᵀS`.

    `q`, `k` and `v` may be slices of one projection, and are then read with no copy.

    Args:
        q: `[B, T, H / group, K]`, with K at most 256. So is `k`. Both are rounded to the dtype of `v`.
            Each head serves a group of neighbouring heads of `v`, which is often just one.
        v: `[B, T, H, V]`.
        g: `[B, T, H, K]`, the natural logarithms of the decay factors, from 0 to −inf.
        beta: `[B, T, H]`. The rule is stable if `beta · ‖k‖²` is from 0 to 2.
        scale: None means `K ** -0.5`.
        initial_state: `[N, H, K, V]`. None stands for zeros.
        output_final_state: Return the state after each sequence. For an empty one, that is its initial state.
        use_qk_l2norm_in_kernel: Apply `l2norm` to `q` and `k`.
        use_gate_in_kernel: The decay is `−exp(A_log) · softplus(g + dt_bias)`.
        A_log: `[H]` or `[1, 1, H, 1]`, for `use_gate_in_kernel`. None stands for zeros.
        dt_bias: `[H · K]` or `[H, K]`, for `use_gate_in_kernel`. None stands for zeros.
        lower_bound: A negative number. The gate is then `lower_bound · sigmoid(exp(A_log) · (g + dt_bias))`.
            Without `use_gate_in_kernel` there is no gate, and it has no effect.
        use_beta_sigmoid_in_kernel: The rate is `sigmoid(beta)`.
        allow_neg_eigval: It is twice that.
        state_v_first: Both states are `[N, H, V, K]`.
        cu_seqlens: The `[N + 1]` bounds of packed sequences. B is then 1.
        process_group: Each of its ranks passes an equal slice of the T axis, in order. `cu_seqlens` and both states
            describe the whole.

    Returns:
        The output, like `v`, and the final state or None. The state is float32, or float64 if `v` is.
    """
    gates = use_gate_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval
    flags = KdaFlags(output_final_state, use_qk_l2norm_in_kernel, *gates, state_v_first)
    given = DeltaInputs(q, k, v, g, beta, A_log, dt_bias)
    inputs, options = checked_kda(given, scale, initial_state, cu_seqlens, lower_bound, flags, group_of(process_group))
    arguments: Any = *inputs, turned(initial_state, state_v_first), cu_seqlens, options
    o, final, *_ = kda_by_chunks(*arguments)
    return o, returned_state(final, output_final_state, state_v_first)


# %% fold="The same arguments, token by token" tags=["api"] module="recurrences.delta.kda.operators"
def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    state_pool: Tensor | None = None,
    state_indices: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_kda` one token at a time, for decoding. Its backward pass is the chunked one.

    With `state_pool` in place of `initial_state`, sequence n starts from its row `state_indices[n]`, and overwrites
    it. A negative index marks padding. The call then returns no state, and has no gradient.
    """
    gates = use_gate_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval
    flags = KdaFlags(output_final_state, use_qk_l2norm_in_kernel, *gates, state_v_first)
    given = DeltaInputs(q, k, v, g, beta, A_log, dt_bias)
    inputs, options = checked_kda(given, scale, initial_state, cu_seqlens, lower_bound, flags)
    options = options._replace(v_first=True) if state_v_first else options
    if has_pool(state_pool, state_indices, initial_state):
        require_state_pool(state_pool, state_indices, k, v, cu_seqlens, state_v_first)
        return kda_in_pool(list(inputs), state_pool, state_indices, cu_seqlens, options), None
    arguments: Any = *inputs, initial_state, cu_seqlens, options
    o, final = kda_by_steps(*arguments)
    return o, final if output_final_state else None


def fused_recurrent_kda_ref(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    """`fused_recurrent_kda` in plain PyTorch."""
    return chunk_kda_ref(q, k, v, g, beta, **kwargs)


# %% [markdown]
# ## Checks
#
# With a `gate`, a case has the options that models pass, and its $q$, $k$ and $v$ are slices of one tensor. The biases
# spread the features from almost no decay to a strong one, or saturate them all. Each gate makes other compiled
# kernels, so the full-size cases take each on every tuned shape.


# %% fold="The inputs" tags=["checks"] module="recurrences.delta.kda.operators"
def kda_model_inputs(gate: str | None = None, **options: Any) -> dict[str, Any]:
    inputs = kda_inputs(**options)
    if gate is None:
        return inputs
    heads = [3 * inputs["q"], 3 * inputs["k"], inputs["v"]]
    slices = torch.cat([each.flatten(2) for each in heads], dim=2).split([each[0, 0].numel() for each in heads], dim=2)
    q, k, v = (part.view(each.shape) for part, each in zip(slices, heads, strict=True))
    (_, _, H, K), wide = inputs["g"].shape, inputs["g"].dtype
    dt_bias = lab.randn(H * K, dtype=wide) + (6 if gate == "saturated" else torch.linspace(-7, 0, K).repeat(H).to(v))
    logits = {"g": lab.randn(*inputs["g"].shape, dtype=v.dtype), "beta": torch.randn_like(inputs["beta"])}
    parameters = {"A_log": lab.randn(H, dtype=wide) / 4, "dt_bias": dt_bias}
    flags = dict.fromkeys(KdaFlags._fields, True) | {"allow_neg_eigval": options.get("allow_neg_eigval", False)}
    others = {
        "initial_state": inputs["initial_state"].mT.contiguous(),
        "lower_bound": None if gate == "softplus" else -5,
    }
    return inputs | {"q": q, "k": k, "v": v} | logits | parameters | flags | others


def assert_kda_matches(function: Any, inputs: dict[str, Any], roundings: int = 3) -> None:
    """Each result is judged as a whole. One head's sum for `A_log` can cancel, so it gets more room."""
    upstream = [torch.randn_like(inputs[name]) for name in ("v", "initial_state")]
    ours, tolerance = lab.evaluate(function, inputs, upstream), roundings * lab.TOLERANCES[inputs["v"].dtype]
    for name, exact in lab.evaluate_exactly(chunk_kda_ref, inputs, upstream).items():
        room = 8 if name == "gradient of A_log" else 1
        lab.assert_close(ours[name].double().flatten(), exact.flatten(), tolerance=room * tolerance, name=name)


# %% tags=["checks"] module="recurrences.delta.kda.operators"
GATES = "bounded", "softplus"
PACKED_GROUPS: Any = {"lengths": [130, 0, 270], "group": 2}


@lab.check(
    lab.case(shape=(2, 20, 1, 40, 18), scale=0.3),
    lab.case(shape=(1, 36, 3, 16, 16), lengths=[0, 33, 3], group=3, gate="softplus", allow_neg_eigval=True),
    lab.case(shape=(1, 20, 2, 20, 7), gate="bounded"),
    lab.case(shape=(1, 36, 2, 16, 16), dtype=FP16, gate="bounded"),
    lab.case(shape=(1, 70, 2, 64, 64), dtype=BF16, gate="saturated"),
    *(lab.full_size(shape=(1, 200, 16, K, V), dtype=BF16) for K, V in FEATURE_HEADS),
    *(
        lab.full_size(shape=(1, 400, 16, K, V), dtype=BF16, gate=gate, **PACKED_GROUPS)
        for K, V in FEATURE_HEADS
        for gate in GATES
    ),
    *(lab.full_size(shape=(1, 2100, 32, 128, 128), dtype=BF16, gate=gate) for gate in (*GATES, "saturated")),
    lab.full_size(shape=(1, 2100, 32, 128, 128), dtype=BF16, use_qk_l2norm_in_kernel=True),
    *(lab.full_size(shape=(1, 8200, 2, K, V), dtype=BF16, gate="bounded") for K in (64, 128) for V in (64, 128, 256)),
    *(lab.full_size(shape=(1, 200, 16, K, K), dtype=dtype) for K in (64, 128, 256) for dtype in (FP16, FP32)),
)
def kda_matches_reference(**options: Any) -> None:
    assert_kda_matches(chunk_kda, kda_model_inputs(**options))


@lab.check(*(lab.full_size(decays=DECAYS[kind]) for kind in (0, 2, 4)), lab.case(decays=DECAYS[3], T=66, K=64))
def tuned_kda_takes_any_decay(decays: tuple[float, ...], T: int = 200, K: int = 128) -> None:
    assert_gradients_match(chunk_kda, chunk_kda_ref, with_decays(kda_inputs((1, T, 1, K, K), BF16), decays))


@lab.check(lab.full_size())
def tuned_kda_takes_mixed_decays() -> None:
    """Few features survive, so a row's gradient is a few dot products, which can cancel. We judge 16 heads at once."""
    assert_kda_matches(chunk_kda, with_decays(kda_inputs((1, 200, 16, 128, 128), BF16), DECAYS[3]), roundings=2)


@lab.check(*(lab.case(gate=gate) for gate in GATES))
def kda_passes_gradcheck(gate: str) -> None:
    lab.assert_gradcheck(chunk_kda, **kda_model_inputs(gate, shape=(1, 34, 1, 3, 2), dtype=torch.float64))


@lab.check(lab.case(shape=(2, 36, 1, 8, 5)), lab.case(shape=(1, 70, 1, 4, 6), lengths=[0, 3, 65]))
def kda_runs_in_segments(**options: Any) -> None:
    def in_segments(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **others: Any) -> Any:
        kda = Kda(k.shape[3] ** -0.5, keep_final=True, segment=32)
        return kda_by_chunks(q, k, v, g, beta, None, None, others["initial_state"], others["cu_seqlens"], kda)[:2]

    assert_gradients_match(in_segments, chunk_kda_ref, kda_inputs(**options))


@lab.check(
    lab.case(shape=(1, 70, 1, 8, 5), start=32, stop=64),
    lab.case(shape=(1, 40, 2, 8, 5), start=6, stop=30, lengths=[4, 0, 36], group=2, gate="softplus"),
    *(lab.full_size(shape=(1, 200, 16, K, V), dtype=BF16) for K, V in FEATURE_HEADS[:9]),
    *(lab.full_size(shape=(1, 400, 16, 128, 128), dtype=BF16, gate=gate, **PACKED_GROUPS) for gate in GATES),
)
def ill_conditioned_kda_matches(start: int = 64, stop: int = 128, **options: Any) -> None:
    inputs = kda_model_inputs(**options, allow_neg_eigval="gate" in options)
    assert_kda_matches(chunk_kda, with_reflections(inputs, start, stop), roundings=8)


@lab.check(
    lab.case(shape=(1, 5, 2, 8, 5), group=2),
    *(lab.case(shape=(1, 5, 1, 16, 16), gate=gate) for gate in GATES),
    *(lab.full_size(shape=(16, 5, 8, K, K), dtype=BF16, gate=gate) for K in (64, 128, 256) for gate in (None, *GATES)),
)
def kda_decodes(**options: Any) -> None:
    decode = in_pieces(fused_recurrent_kda, [1, 0, 4], ["q", "k", "v", "g", "beta"], "initial_state")
    assert_kda_matches(decode, kda_model_inputs(**options))


@lab.example(chunk_kda, chunk_kda_ref, roundings=4, chunkwise=True)
def kda_example(sample: lab.Sample) -> dict[str, Any]:
    arguments = feature_example(sample)
    H, K = arguments["g"].shape[2:]
    normalise = sample.choose(False, True) and K > 4  # a shorter key's gradient cancels
    k = arguments["k"] if normalise else sample.adjusted(arguments["k"], l2norm_ref)
    arguments |= {
        "k": k,
        "beta": sample.adjusted(sample.tokens(H), torch.sigmoid),
        "use_qk_l2norm_in_kernel": normalise,
    }
    if sample.choose(False, True):
        bias = sample.adjusted(sample.parameter(H * K), lambda x: x.sigmoid() - 4)
        arguments |= {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True, "dt_bias": bias}
        arguments["lower_bound"] = sample.choose(None, -5.0)
        if sample.dtype.itemsize > 2:  # a head's one sum for A_log can cancel in 16 bits
            arguments["A_log"] = sample.adjusted(sample.parameter(H), lambda x: x.sigmoid() / 4)
    return arguments


@lab.example(fused_recurrent_kda, fused_recurrent_kda_ref, roundings=4, stepwise=True, chunkwise=True)
def kda_steps_example(sample: lab.Sample) -> dict[str, Any]:
    return kda_example.arguments(sample)


# %%
lab.run(kda_matches_reference, tuned_kda_takes_any_decay, kda_passes_gradcheck, kda_runs_in_segments)
lab.run(tuned_kda_takes_mixed_decays, ill_conditioned_kda_matches, kda_decodes)

# %% [markdown]
# ## Performance
#
# We time one sequence with 32 heads of 128, with the norm and both gates in the kernel. The parameters are as fla's
# layer initialises them. With the bounded gate, fla is given `safe_gate=True`, which turns on its own fast path.


# %% fold="The workload" tags=["checks"] module="recurrences.delta.kda.operators"
def kda_by_matrices(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: Any) -> Tensor:
    """The chunked form in PyTorch, with the norm and the gates. It is quick enough for long sequences."""
    g = kda_gate(g, options["A_log"], options["dt_bias"], options["lower_bound"])
    tokens = l2norm_ref(q) * q.shape[3] ** -0.5, l2norm_ref(k), v, g, beta.sigmoid()[..., None]
    S, outputs = v.new_zeros(k.shape[3], v.shape[3]), []
    for chunk in zip(*(each.transpose(1, 2).split(64, dim=2) for each in tokens), strict=True):
        o, S = kda_chunk(S, *chunk)
        outputs.append(o)
    return torch.cat(outputs, dim=2).transpose(1, 2)


def kda_workload(
    T: int, lower_bound: float | None, backward: bool, packed: bool = False, H: int = 32, K: int = 128
) -> lab.Workload:
    q, k, v, g = (lab.randn(1, T, H, K, dtype=BF16) for _ in range(4))
    steps = 0.001 * 100 ** torch.rand_like(lab.randn(H * K))
    rates = 1 + 15 * torch.rand_like(lab.randn(H))
    inputs: dict[str, Any] = {"q": q, "k": k, "v": v, "g": g, "beta": lab.randn(1, T, H, dtype=BF16)}
    inputs |= {"A_log": rates.log() if lower_bound is None else 0 * rates, "dt_bias": steps.expm1().log()}
    inputs |= dict.fromkeys(["use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"], True)
    inputs |= {"lower_bound": lower_bound, "cu_seqlens": lab.bounds_of(lab.mixed_lengths(T)) if packed else None}

    def call_peer(function: Any, **arguments: Any) -> Any:
        return function(**arguments, safe_gate=lower_bound is not None)

    peers, passes = lab.installed_peer("fla.ops", "chunk_kda", call_peer), 14 if backward else 5
    return lab.Workload(chunk_kda, kda_by_matrices, inputs, passes * v.nbytes, backward=backward, peers=peers)


@lab.check(lab.case(lower_bound=-5.0), lab.case(lower_bound=None))
def the_kda_workloads_reference_is_right(lower_bound: float | None) -> None:
    inputs = kda_workload(70, lower_bound, backward=False, H=2, K=8).arguments
    lab.assert_close(*(lab.evaluate_exactly(each, inputs, None)["output"] for each in (kda_by_matrices, chunk_kda_ref)))


# %% tags=["checks"] module="recurrences.delta.kda.operators"
KDA_SIZES: Any = {"sizes": [512, 2048, 8192, 32768], "variants": LONG_VARIANTS}


@lab.benchmark("KDA, forward, 1 × T × 32 × 128", target=lab.FasterThan(1.8, "fla"), **KDA_SIZES)
def kda_forward_speed(T: int = 8192, packed: bool = False) -> lab.Workload:
    return kda_workload(T, -5.0, backward=False, packed=packed)


@lab.benchmark(
    "KDA, forward and backward, 1 × T × 32 × 128", target=lab.FasterThan(1.6, "fla", memory_ratio=1), **KDA_SIZES
)
def kda_speed(T: int = 8192, packed: bool = False) -> lab.Workload:
    return kda_workload(T, -5.0, backward=True, packed=packed)


@lab.benchmark(
    "KDA with the softplus gate, forward and backward, 1 × T × 32 × 128", target=lab.FasterThan(1.3, "fla"), **KDA_SIZES
)
def kda_softplus_speed(T: int = 8192, packed: bool = False) -> lab.Workload:
    return kda_workload(T, None, backward=True, packed=packed)


# %%
lab.run(the_kda_workloads_reference_is_right)
lab.show(kda_forward_speed)
lab.show(kda_speed)
lab.show(kda_softplus_speed)

# %% [markdown]
# We counted 13 passes forward and 49.5 in all, which would take 0.29 and 1.1 ms. Both take about twice that, and in
# each one kernel is to blame. The WY kernel is two thirds of the forward pass, and the features kernel nearly half of
# the whole. They wait for arithmetic and not for memory. Each needs all of a thread's 255 registers, so an SM holds
# only eight warps, and has little else to do while they wait for a matmul. Smaller blocks of features and a cap on the
# registers both made them slower.
#
# The softplus gate shows what the shortcut buys: with all six levels, training takes over a quarter longer. Up to 2,048
# tokens the time is the host's, for fla as for us. Packing costs about 5%.
#
# Speeds differ between versions of Triton, so we time these and GLA again on the oldest that we support.


# %% tags=["checks"] module="recurrences.delta.kda.operators"
@lab.experiment("GLA and KDA on the oldest Triton")
def kda_on_the_oldest() -> dict[str, Any]:
    return lab.headlines(gla_speed, kda_forward_speed, kda_speed, kda_softplus_speed)


# %%
Markdown(lab.beside_records(kda_on_the_oldest))

# %% [markdown]
# ## Takeaways
#
# - The slow path of a chunked kernel can be the fast path of decoding.
# - An option that changes the compiled code needs a full-size check of its own.
#
# ## Exercises
#
# **1.** Write a whole recurrent forward pass for KDA, in `float32`, with a program for each head. The keys have 16
# features and the values 32. The state starts at zero, and the scale is 1. `g` holds the logits of the bounded gate,
# with a bound of −5, a strength of 1 and no bias. The queries and the keys still need their norm.


# %%
# The checker of exercise 1. Run it before the cell below.
@lab.exercise(hint="Fade first. The error is what the faded state gets wrong.")
def recurrent_kda(kernel):
    inputs, output = kda_inputs((1, 5, 3, 16, 32), scale=1, initial_state=None), lab.unwritten(1, 5, 3, 32)
    inputs |= {"g": lab.randn(1, 5, 3, 16) - 2, "k": lab.randn(1, 5, 3, 16), "lower_bound": -5}
    inputs |= {"use_gate_in_kernel": True, "use_qk_l2norm_in_kernel": True}
    kernel[(3,)](*(inputs[name] for name in ("q", "k", "v", "g", "beta")), output, 5, 3)
    lab.assert_close(output, chunk_kda_ref(**inputs)[0], name="o")


# %% tags=["exercise"]
@jit
def my_kda_kernel(q_ptr, k_ptr, v_ptr, g_ptr, beta_ptr, o_ptr, T, H):
    for t in range(T):
        j = (t * H + tl.program_id(0)) * 32 + tl.arange(0, 32)
        # Apply the gate and the norms, fade the state, find the error, write it, and read with the query.
        tl.store(o_ptr + j, tl.load(v_ptr + j))


recurrent_kda.attempt(my_kda_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# With the key's features as a column and the value's as a row, broadcasting does the rest.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 1, in code
@jit
def plain_kda_kernel(q_ptr, k_ptr, v_ptr, g_ptr, beta_ptr, o_ptr, T, H):
    S = tl.zeros([16, 32], tl.float32)
    for t in range(T):
        row = t * H + tl.program_id(0)
        i, j = row * 16 + tl.arange(0, 16)[:, None], row * 32 + tl.arange(0, 32)[None, :]
        S *= tl.exp(-5 * tl.sigmoid(tl.load(g_ptr + i)))
        q, k = tl.load(q_ptr + i), tl.load(k_ptr + i)
        q, k = q / tl.sqrt(tl.sum(q * q) + 1e-6), k / tl.sqrt(tl.sum(k * k) + 1e-6)
        S += tl.load(beta_ptr + row) * k * (tl.load(v_ptr + j) - tl.sum(k * S, axis=0, keep_dims=True))
        tl.store(o_ptr + j, tl.sum(q * S, axis=0, keep_dims=True))


recurrent_kda.verify(plain_kda_kernel)

# %% [markdown]
# ## Sources
#
# - The functions' names and arguments are [fla's](https://github.com/fla-org/flash-linear-attention), and the
#   benchmarks' parameters are those of its `KimiDeltaAttention` layer.
