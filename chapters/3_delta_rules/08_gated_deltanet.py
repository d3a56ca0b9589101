# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Gated DeltaNet, as models call it
#
# **Needs:** [The gradients of the queries, keys and gates](07_delta_gradients.py).
#
# This chapter joins the forward and the backward kernels to PyTorch, as `chunk_gated_delta_rule` and
# `chunk_delta_rule`. Then it checks them on every shape that we ship, and times them.
# [A later chapter](../5_layers_and_losses/18_gated_deltanet_layer.py) times them on the shapes that Qwen3.5 and OLMo's
# hybrid run.

# %%
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP16, FP32
from fla_book.checks.recurrences.delta.forward import delta_inputs, delta_speed_inputs
from fla_book.checks.recurrences.delta.wy import delta_by_matrices
from fla_book.checks.recurrences.linear.backward import CUT_HEADS, HEAD_SIZES, assert_gradients_match
from fla_book.checks.recurrences.linear.forward import DECAYS, LENGTHS, VARIANTS, with_decays
from fla_book.ops.common.l2norm import l2norm_ref
from fla_book.ops.common.varlen import clear_tail
from fla_book.ops.recurrences.arguments import default_scale, require_recurrence, require_scalars
from fla_book.ops.recurrences.delta.backward import reversed_chain, run_both_chains
from fla_book.ops.recurrences.delta.gradients import run_input_gradients
from fla_book.ops.recurrences.delta.forward import delta_chain, plan_delta, run_delta, turned_copy
from fla_book.ops.recurrences.delta.gates import DeltaInputs
from fla_book.ops.recurrences.delta.reference import chunk_delta_rule_ref, chunk_gated_delta_rule_ref
from fla_book.ops.recurrences.delta.wy import Delta, allocate_wy, for_kernels, prepare_chunks, prepared_from
from fla_book.ops.recurrences.driver import Outputs, from_entering, run_chunks
from fla_book.ops.recurrences.states import turned, upstream_of
from fla_book.ops.recurrences.windows import with_windows
from fla_book.runtime import (
    Call,
    allocate_gradients,
    by_narrow_heads,
    count_parts,
    group_of,
    in_dtype_of,
    is_traced,
    operator,
    recorded_launches,
    require_flags,
    require_shape,
    share_among,
    sliced,
    unless_empty,
)

# %% [markdown]
# ## Joining PyTorch
#
# The forward operator returns $X$, $W$ and the factors as *by-products*: results that have no gradient, and are only
# there to be saved.


# %% tags=["ops"] module="recurrences.delta.chunk"
@operator
def delta_by_chunks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    options: Delta,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    return run_delta(DeltaInputs(q, k, v, g, beta, A_log, dt_bias), initial, cu_seqlens, options)


# %% [markdown]
# The backward makes them again if it is given none, which the next chapter will use. If only $v$ or the initial state
# needs a gradient, the backward chain is enough. Segments pay less here than in the forward, since two whole chains can
# run side by side, so we cut only up to 16 programs.


# %% tags=["ops"] module="recurrences.delta.chunk"
@operator
def delta_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    X: Tensor | None,
    W: Tensor | None,
    factors: Tensor | None,
    do: Tensor,
    dfinal: Tensor | None,
    wanted: list[bool],
    options: Delta,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    inputs = DeltaInputs(q, k, v, g, beta, A_log, dt_bias)
    initial, dfinal = turned(initial, options.v_first), turned(dfinal, options.v_first)
    wants_q, wants_k, wants_v, *wants_gates, wants_initial = wanted
    needs_states = wants_q or wants_k or any(wants_gates)
    made = [needs_states, needs_states, wants_v, *wants_gates, wants_initial]
    dq, dk, dv, dg, dbeta, dA_log, ddt_bias, dinitial = allocate_gradients([*inputs, initial], made)
    if not is_traced(v):
        inputs, do = for_kernels(inputs), with_windows(do.contiguous())
        if X is None or W is None or factors is None:
            prepared = prepared_from(inputs, *allocate_wy(k, v))
            prepare_chunks(inputs, prepared, cu_seqlens, options)
        else:
            prepared = prepared_from(inputs, X, W, factors)
        forward = delta_chain(prepared)
        plan = plan_delta(forward, cu_seqlens, options.segment, most_programs=16, group=options.group)
        into = Outputs(*unless_empty(dv, dinitial))
        if needs_states:
            kept = run_both_chains(forward, plan, initial, do, dfinal, into)
            gradients = DeltaInputs._make([dq, dk, dv, *unless_empty(dg, dbeta, dA_log, ddt_bias)])
            run_input_gradients(inputs, prepared, kept, gradients, plan, options)
        else:
            run_chunks(reversed_chain(forward, do), plan, initial=dfinal, into=into)
        clear_tail(cu_seqlens, dq, dk, dv, dg, dbeta)
    return dq, dk, dv, dg, dbeta, dA_log, ddt_bias, turned_copy(dinitial) if options.v_first else dinitial


DELTA_INPUTS = *DeltaInputs._fields, "initial"
WY_RESULTS = "X", "W", "factors"


def delta_gradients(call: Call, saved: list[Any], do: Tensor | None, dfinal: Tensor | None) -> dict[str, Tensor]:
    upstream = upstream_of(call.v, do, dfinal, call.options.keep_final)
    inputs = call.values(*DELTA_INPUTS, "cu_seqlens")
    arguments: Any = *inputs, *saved, *upstream, call.wants(*DELTA_INPUTS), call.options
    return dict(zip(DELTA_INPUTS, delta_backward(*arguments), strict=True))


@delta_by_chunks.backward(
    saving=[*DELTA_INPUTS, "cu_seqlens", *WY_RESULTS, "entering"],
    outputs=["o", "final"],
    by_products=[*WY_RESULTS, "entering"],
)
def chunk_gradients(call: Call, do: Tensor | None, dfinal: Tensor | None) -> dict[str, Tensor]:
    return delta_gradients(from_entering(call, call.options.v_first), call.values(*WY_RESULTS), do, dfinal)


# %% [markdown]
# The flags have fla's names. Some make sense only together, and a parameter that would be silently ignored is refused.


# %% tags=["ops"] module="recurrences.delta.chunk"
class DeltaFlags(NamedTuple):
    output_final_state: bool
    use_qk_l2norm_in_kernel: bool
    state_v_first: bool
    use_gate_in_kernel: bool = False
    use_beta_sigmoid_in_kernel: bool = False
    allow_neg_eigval: bool = False


def require_gates(inputs: DeltaInputs, flags: DeltaFlags) -> None:
    require_scalars(inputs.v, beta=inputs.beta)
    if inputs.g is not None:
        require_scalars(inputs.v, g=inputs.g)
    if flags.use_gate_in_kernel and (inputs.g is None or inputs.A_log is None):
        raise ValueError("use_gate_in_kernel is True; expected both g and A_log to be tensors")
    if flags.allow_neg_eigval and not flags.use_beta_sigmoid_in_kernel:
        raise ValueError("allow_neg_eigval is True; expected use_beta_sigmoid_in_kernel=True with it")
    for name, parameter in (("A_log", inputs.A_log), ("dt_bias", inputs.dt_bias)):
        if parameter is not None:
            require_shape(name, parameter, inputs.v.shape[2:3], "one number for each head of v", inputs.v.device)
            if not flags.use_gate_in_kernel:
                raise ValueError(f"{name} is given; expected use_gate_in_kernel=True with it")


# %% [markdown]
# `checked_delta` [checks the arguments](../2_linear_attention/03_states.py), and turns the flags into options.
# `call_delta` calls the forward operator, which it is given because the next chapter has another. Values that are too
# wide for a tile run as several heads, each with a copy of the gates. The public functions are then only names and
# documentation. `sliced` lets them take a `process_group`, for
# [several devices](../6_models/09_context_parallelism.py).


# %% fold="From the arguments to the operator" tags=["ops"] module="recurrences.delta.chunk"
def checked_delta(
    inputs: DeltaInputs,
    scale: float | None,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    flags: DeltaFlags,
    group: str | None = None,
) -> Delta:
    require_flags(flags)
    v_first = flags.state_v_first
    require_recurrence({"q": inputs.q, "k": inputs.k}, inputs.v, initial, cu_seqlens, grouped=True, v_first=v_first)
    require_gates(inputs, flags)
    beta_top = 2 if flags.allow_neg_eigval else 1 if flags.use_beta_sigmoid_in_kernel else 0
    scale = default_scale(scale, inputs.q.shape[3])
    return Delta(scale, flags.use_qk_l2norm_in_kernel, flags.output_final_state, beta_top, v_first, group=group)


def call_delta(
    forward: Any, inputs: DeltaInputs, initial: Tensor | None, cu_seqlens: Tensor | None, options: Delta
) -> tuple[Tensor, Tensor | None]:
    q, k, v, g, beta, A_log, dt_bias = inputs
    parts, v_first = count_parts(v), options.v_first
    if parts <= 1:
        o, final, *_ = forward(*in_dtype_of(v, q, k), *inputs[2:], initial, cu_seqlens, options)
        return o, final if options.keep_final else None
    parameters = [None if each is None else share_among(parts, each, 0) for each in (A_log, dt_bias)]

    def recurrence(g: Tensor | None, beta: Tensor, part: Tensor, start: Tensor | None) -> Any:
        keys = in_dtype_of(part, q, k)
        o, final, *_ = forward(*keys, part, g, beta, *parameters, turned(start, v_first), cu_seqlens, options)
        return o, turned(final, v_first)

    o, final = by_narrow_heads(recurrence, (g, beta), v, turned(initial, v_first))
    return o, turned(final, v_first).contiguous() if options.keep_final else None


# %% tags=["api"] module="recurrences.delta.chunk"
@sliced("v")
def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    process_group: Any = None,
) -> tuple[Tensor, Tensor | None]:
    """By chunks: for each token `S ← exp(g) S`, then `S ← S + beta k (v − Sᵀk)ᵀ`, and then `o = scale · qᵀS`.

    `q`, `k` and `v` may be slices of one projection, and are then read with no copy.

    Args:
        q: `[B, T, H / group, K]`, with K at most 256. So is `k`. Both are rounded to the dtype of `v`.
            Each head serves a group of neighbouring heads of `v`, which is often just one.
        v: `[B, T, H, V]`.
        g: `[B, T, H]`, the natural logarithm of the decay factor, from 0 to −inf. None means no decay.
        beta: `[B, T, H]`. The rule is stable if `beta · ‖k‖²` is from 0 to 2.
        scale: None means `K ** -0.5`.
        initial_state: `[N, H, K, V]`. None stands for zeros.
        output_final_state: Return the state after each sequence. For an empty one, that is its initial state.
        use_qk_l2norm_in_kernel: Apply `l2norm` to `q` and `k`. The unit vectors are not rounded.
        use_gate_in_kernel: The decay is `−exp(A_log) · softplus(g + dt_bias)`.
        A_log: `[H]`, for `use_gate_in_kernel`.
        dt_bias: `[H]`, for `use_gate_in_kernel`. None stands for zeros.
        use_beta_sigmoid_in_kernel: The rate is `sigmoid(beta)`.
        allow_neg_eigval: It is twice that.
        state_v_first: Both states are `[N, H, V, K]`.
        cu_seqlens: The `[N + 1]` bounds of packed sequences. B is then 1.
        process_group: Each of its ranks passes an equal slice of the T axis, in order. `cu_seqlens` and both states
            describe the whole.

    Returns:
        The output, like `v`, and the final state or None. The state is float32, or float64 if `v` is.
    """
    inputs = DeltaInputs(q, k, v, g, beta, A_log, dt_bias)
    flags = DeltaFlags(
        output_final_state,
        use_qk_l2norm_in_kernel,
        state_v_first,
        use_gate_in_kernel,
        use_beta_sigmoid_in_kernel,
        allow_neg_eigval,
    )
    options = checked_delta(inputs, scale, initial_state, cu_seqlens, flags, group_of(process_group))
    return call_delta(delta_by_chunks, inputs, initial_state, cu_seqlens, options)


@sliced("v")
def chunk_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    use_qk_l2norm_in_kernel: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    process_group: Any = None,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_gated_delta_rule` with no decay."""
    flags = DeltaFlags(output_final_state, use_qk_l2norm_in_kernel, state_v_first)
    inputs = DeltaInputs(q, k, v, None, beta)
    options = checked_delta(inputs, scale, initial_state, cu_seqlens, flags, group_of(process_group))
    return call_delta(delta_by_chunks, inputs, initial_state, cu_seqlens, options)


# %% [markdown]
# ## Checks
#
# The full-size cases are there to check [the compiler's work](07_delta_gradients.py#When-the-compiler-is-wrong), so
# they take every tuned shape. With `as_models_call`, a case has every option at once, and its $q$, $k$ and $v$ are
# slices of one tensor.


# %% tags=["checks"] module="recurrences.delta.chunk"
def model_inputs(as_models_call: bool = False, **options: Any) -> dict[str, Any]:
    inputs = delta_inputs(**options)
    if not as_models_call:
        return inputs
    heads = [3 * inputs["q"], 3 * inputs["k"], inputs["v"]]
    projection = torch.cat([each.flatten(2) for each in heads], dim=2)
    slices = projection.split([each.shape[2] * each.shape[3] for each in heads], dim=2)
    q, k, v = (part.view(each.shape) for part, each in zip(slices, heads, strict=True))
    g, beta = torch.randn_like(inputs["beta"]), torch.randn_like(inputs["beta"])
    A_log, dt_bias = lab.randn(2, v.shape[2], dtype=inputs["g"].dtype) - 2
    tensors = {"q": q, "k": k, "v": v, "g": g, "beta": beta, "A_log": A_log, "dt_bias": dt_bias}
    flags = dict.fromkeys(DeltaFlags._fields, True)
    return inputs | tensors | flags | {"initial_state": inputs["initial_state"].mT.contiguous()}


ODD_HEADS = [(96, 96), (192, 192)]


@lab.check(
    lab.case(shape=(2, 35, 3, 16, 16), group=3, as_models_call=True),
    lab.case(shape=(1, 70, 2, 96, 192), dtype=BF16, lengths=[66, 0, 4], group=2, as_models_call=True),
    lab.case(shape=(1, 3, 2, 4, 260), as_models_call=True),
    lab.case(shape=(2, 3, 10, 16, 16), dtype=FP16, group=5, as_models_call=True),
    *(
        lab.full_size(shape=(1, 400, 16, K, V), dtype=BF16, lengths=[130, 0, 270], group=2, as_models_call=True)
        for K, V in [*HEAD_SIZES, *ODD_HEADS]
    ),
    *(lab.full_size(shape=(1, 200, 16, K, V), dtype=BF16, **gate) for K, V in ODD_HEADS for gate in ({}, {"g": None})),
    lab.full_size(shape=(1, 400, 16, 128, 128), dtype=FP16, group=2, as_models_call=True),
    lab.full_size(shape=(1, 8200, 8, 128, 128), dtype=BF16, lengths=[8200], group=4, as_models_call=True),
    lab.full_size(shape=(1, 2100, 32, 128, 128), dtype=BF16, lengths=[2100], group=2, as_models_call=True),
    lab.full_size(shape=(1, 200, 4, 256, 512), dtype=BF16, as_models_call=True),
    lab.case(shape=(2, 40, 1, 20, 7), scale=0.3),
    lab.case(shape=(1, 40, 2, 8, 5)),
    lab.case(shape=(1, 130, 1, 128, 128), dtype=BF16),
    lab.case(shape=(1, 66, 1, 8, 12), lengths=[0, 32, 1, 33, 0]),
    lab.case(shape=(1, 20, 4, 8, 12), group=2, use_qk_l2norm_in_kernel=True),
    lab.case(shape=(1, 17, 1, 256, 20), dtype=FP16, g=None, initial_state=None, output_final_state=False),
    lab.full_size(shape=(1, 4096, 4, 128, 128), dtype=BF16),
    lab.full_size(shape=(1, 4096, 16, 64, 64), dtype=BF16, g=None),
    lab.full_size(
        shape=(1, 400, 32, 128, 128), dtype=BF16, lengths=[130, 0, 270], group=2, use_qk_l2norm_in_kernel=True
    ),
    *(
        lab.full_size(shape=(1, 200, 16, K, V), dtype=dtype, **gate)
        for K, V in HEAD_SIZES
        for dtype in (BF16, FP16)
        for gate in ({}, {"g": None})
    ),
    *(
        lab.full_size(shape=(1, 400, 16, 128, V), dtype=dtype, lengths=[130, 0, 270], **gate)
        for V in (128, 256)
        for dtype in (BF16, FP16)
        for gate in ({}, {"g": None})
    ),
    *(
        lab.full_size(shape=(1, 8200, 1, K, V), dtype=dtype)
        for K, V, dtype in [*CUT_HEADS, (128, 256, BF16), (96, 96, BF16), (96, 192, BF16)]
    ),
    lab.full_size(shape=(1, 17000, 2, 128, 128), dtype=BF16, lengths=[15000, 2000], group=2),
    *(lab.full_size(shape=(1, 200, 16, K, K), dtype=FP32) for K in (64, 128, 256)),
    *(lab.full_size(shape=(1, 400, 3, K, K), dtype=BF16, lengths=[130, 0, 270], g=None) for K in (64, 128, 256)),
)
def delta_matches_reference(**options: Any) -> None:
    assert_gradients_match(chunk_gated_delta_rule, chunk_gated_delta_rule_ref, model_inputs(**options))


@lab.check(*(lab.case(decays=each) for each in DECAYS))
def delta_takes_any_decay(decays: tuple[float, ...]) -> None:
    inputs = with_decays(delta_inputs((1, 64, 1, 8, 5)), decays)
    assert_gradients_match(chunk_gated_delta_rule, chunk_gated_delta_rule_ref, inputs)


@lab.check(lab.case(lengths=None, as_models_call=False), lab.case(lengths=[33, 0, 2], as_models_call=True))
def delta_passes_gradcheck(**options: Any) -> None:
    lab.assert_gradcheck(chunk_gated_delta_rule, **model_inputs(shape=(1, 35, 1, 3, 2), dtype=torch.float64, **options))


@lab.check(lab.case(shape=(2, 40, 1, 8, 5)), lab.case(shape=(1, 70, 2, 4, 6), lengths=[0, 3, 65, 2], group=2))
def delta_runs_in_segments(**options: Any) -> None:
    def in_segments(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **others: Any) -> Any:
        delta = Delta(k.shape[3] ** -0.5, normalise=False, keep_final=True, segment=32)
        return delta_by_chunks(q, k, v, g, beta, None, None, others["initial_state"], others["cu_seqlens"], delta)[:2]

    assert_gradients_match(in_segments, chunk_gated_delta_rule_ref, delta_inputs(**options))


# %%
lab.run(delta_matches_reference, delta_takes_any_decay, delta_passes_gradcheck, delta_runs_in_segments)

# %% [markdown]
# None of those inputs has an [ill-conditioned chunk](04_conditioning.py). So we plant a run of two keys in turn, with
# $\beta = 2$ and little decay, between ordinary tokens. The `float32` cases check the steps' arithmetic closely, and
# the full-size ones their compiled code. The second check is one long run, whose errors must not grow with its length,
# however many keys take turns.


# %% tags=["checks"] module="recurrences.delta.chunk"
def with_reflections(inputs: dict[str, Any], start: int, stop: int, keys: int = 2) -> dict[str, Any]:
    k = inputs["k"]
    k[:, start:stop] = k[:, :keys].repeat(1, (stop - start) // keys, 1, 1)
    are_logits = inputs.get("use_gate_in_kernel", False)
    inputs["beta"][:, start:stop] = 9 if are_logits else 2
    if inputs["g"] is not None:
        inputs["g"][:, start:stop] = -9 if are_logits else -0.001
    return inputs


def whole_results(inputs: dict[str, Any]) -> dict[str, tuple[Tensor, Tensor]]:
    """Each output and gradient as one row, beside the exact one. A single token's gradient can cancel to nothing."""
    upstream = [torch.randn_like(inputs[name]) for name in ("v", "initial_state")]
    ours = lab.evaluate(chunk_gated_delta_rule, inputs, upstream)
    exact = lab.evaluate_exactly(chunk_gated_delta_rule_ref, inputs, upstream)
    return {name: (ours[name].double().flatten(), exact[name].flatten()) for name in exact}


@lab.check(
    lab.case(shape=(1, 80, 2, 8, 5), lengths=[4, 0, 76], group=2, as_models_call=True),
    lab.case(shape=(2, 70, 1, 8, 5), g=None),
    lab.case(shape=(1, 128, 1, 16, 2), dtype=FP16),
    *(
        lab.full_size(shape=(1, 400, 16, K, V), dtype=BF16, lengths=[130, 0, 270], group=2, as_models_call=True)
        for K, V in [*HEAD_SIZES, *ODD_HEADS]
    ),
    *(lab.full_size(shape=(1, 200, 16, K, K), dtype=dtype) for K in (64, 128) for dtype in (BF16, FP16)),
    lab.full_size(shape=(1, 8200, 8, 128, 128), dtype=BF16, lengths=[8200], group=4, as_models_call=True),
)
def ill_conditioned_chunks_match(**options: Any) -> None:
    inputs = with_reflections(model_inputs(**options), *((64, 128) if "dtype" in options else (40, 70)))
    for name, (ours, exact) in whole_results(inputs).items():
        lab.assert_close(ours, exact, tolerance=8 * lab.TOLERANCES[inputs["v"].dtype], name=name)


@lab.check(
    lab.case(T=192, keys=2, K=64),
    lab.case(T=128, keys=32, K=128),
    *(lab.full_size(T=4000, keys=keys, K=K) for keys, K in [(2, 64), (32, 128), (4000, 128)]),
)
def reflections_do_not_drift(T: int, keys: int, K: int) -> None:
    inputs = with_reflections(delta_inputs((1, T, 1, K, 64), BF16, use_qk_l2norm_in_kernel=True), 0, T, keys)
    inputs["g"].zero_()
    for name, (ours, exact) in whole_results(inputs).items():
        is_from_a_chain = name in ("output 0", "output 1", "gradient of v", "gradient of initial_state")
        tolerance = 0.004 if is_from_a_chain else 0.1 if name == "gradient of g" else 0.04
        lab.assert_close(ours, exact, tolerance=tolerance, name=name)


# %%
lab.run(ill_conditioned_chunks_match, reflections_do_not_drift)

# %% [markdown]
# Two promises remain. One token that repeats, with $\beta$ near 2, is where rounded unit keys would do the most harm.
# And slices must reach the kernels as they are.


# %% tags=["checks"] module="recurrences.delta.chunk"
@lab.check(*(lab.case(beta=beta) for beta in (1.45, 1.89, 1.8984375, 1.9, 1.90625, 1.92, 2.0)))
def unit_keys_are_not_rounded(beta: float) -> None:
    q, k, v = lab.randn(3, 1, 1, 1, 128, dtype=BF16).repeat(1, 1, 128, 1, 1)
    inputs = {
        "q": q,
        "k": k,
        "v": v,
        "g": None,
        "beta": torch.full_like(v[..., 0], beta, dtype=FP32),
        "use_qk_l2norm_in_kernel": True,
    }
    (exact,) = lab.evaluate_exactly(chunk_gated_delta_rule_ref, inputs, None).values()
    lab.assert_close(chunk_gated_delta_rule(**inputs)[0].flatten(), exact.flatten(), dtype=BF16, tolerance=0.02)


@lab.check()
def slices_are_read_in_place() -> None:
    inputs = model_inputs(shape=(2, 3, 2, 16, 16), group=2, as_models_call=True)
    with recorded_launches() as launches:
        chunk_gated_delta_rule(**inputs)
    read = launches[-1].args[0]
    assert [each.data_ptr() for each in (read.q, read.k, read.v)] == [inputs[name].data_ptr() for name in "qkv"]


# %%
lab.run(unit_keys_are_not_rounded, slices_are_read_in_place)

# %% [markdown]
# A pass that normalises first fails the first of those checks for most keys. Here is one whose rounded unit vector is a
# little too long.

# %%
k = torch.ones(1, 128, 1, 3, dtype=BF16, device=lab.DEVICE)
beta = torch.full_like(k[..., 0], 2)
exact, _ = chunk_delta_rule_ref(k.double(), k.double(), k.double(), beta.double(), use_qk_l2norm_in_kernel=True)
rounded = l2norm_ref(k).double()
with lab.rejected():
    o, _ = chunk_delta_rule_ref(rounded, rounded, k.double(), beta.double())
    lab.assert_close(o.flatten().to(BF16), exact.flatten(), dtype=BF16, tolerance=0.02)

# %% [markdown]
# ## Performance
#
# We time the plain rule, and then the gated one, on a batch of eight.


# %% tags=["checks"] module="recurrences.delta.chunk"
@lab.benchmark(
    "The delta rule, forward and backward, 8 × T × 16 × 128",
    sizes=LENGTHS,
    target=lab.FasterThan(1.4, "fla"),
    variants=VARIANTS,
)
def delta_backward_speed(T: int = 4096, packed: bool = False) -> lab.Workload:
    inputs, peers = delta_speed_inputs(T, packed, False), lab.installed_peer("fla.ops", "chunk_delta_rule")
    return lab.Workload(
        chunk_delta_rule, delta_by_matrices, inputs, 11 * inputs["v"].nbytes, backward=True, peers=peers
    )


@lab.benchmark(
    "The gated delta rule, forward and backward, 8 × T × 16 × 128",
    sizes=LENGTHS,
    target=lab.FasterThan(1.4, "fla"),
    variants=VARIANTS,
)
def gated_delta_backward_speed(T: int = 4096, packed: bool = False) -> lab.Workload:
    inputs, peers = delta_speed_inputs(T, packed, True), lab.installed_peer("fla.ops", "chunk_gated_delta_rule")
    return lab.Workload(
        chunk_gated_delta_rule, delta_by_matrices, inputs, 11 * inputs["v"].nbytes, backward=True, peers=peers
    )


# %%
lab.show(delta_backward_speed)
lab.show(gated_delta_backward_speed)

# %% [markdown]
# Both plots have a logarithmic scale. The plain rule takes 3.8 times the floor, where our passes predicted 3.4, and
# half of fla's time. The largest part is the kernel for the queries and keys, which reads the most. The gate adds about
# a tenth, mostly in that kernel too, for the shares. Packed sequences cost about 4% more. On the left both libraries
# wait for the host.
#
# ## Takeaways
#
# - An operator can save what its forward has made anyway, by returning it as a by-product.
# - Refuse an argument that would have no effect. The caller believes that it has one.
# - Test the options together, as models pass them, and not only one at a time.
#
# ## Exercises
#
# **1.** A layer of Qwen3.5 has 16 heads of keys and 32 of values, all of 128. How many bytes does this operator hold
# for each token until its backward pass, in `bfloat16`?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# Its inputs $q$, $k$ and $v$ are 16 KiB. $X$ and $W$ are 8 KiB together, and the factors 1.25 KiB. The chunks' states
# would have been 16 KiB more.
#
# </details>
#
# **2.** `use_gate_in_kernel` saves a few small launches. What else does it save?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# A rounding. A decay that PyTorch computes in `bfloat16` has three digits, and the kernel's has seven.
#
# </details>
#
# ## Sources
#
# - The model is that of [Gated Delta Networks](https://arxiv.org/abs/2412.06464), by Songlin Yang, Jan Kautz and Ali
#   Hatamizadeh. [Its repository](https://github.com/NVlabs/GatedDeltaNet) names the models that have taken it up:
#   Qwen3-Next, Qwen3.5 and OLMo's hybrid.
# - The functions' names and arguments are [fla's](https://github.com/fla-org/flash-linear-attention).
