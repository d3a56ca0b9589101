# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Decoding with the delta rule
#
# **Needs:** [The delta rule and its WY representation](01_wy_representation.py). Only the shipped code also needs
# [Gated DeltaNet, as models call it](08_gated_deltanet.py).
#
# Chunks suit training, and reading a prompt. But a model that generates text has one new token at a time, and a chunk
# of 64 would be 63 rows of zeros. This chapter gives DeltaNet and Gated DeltaNet a recurrent kernel, and shows that a
# state can pass freely between that and the chunked form.

# %%
import math
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from fla_book import lab
from fla_book.checks.common.inputs import BF16, in_pieces
from fla_book.checks.recurrences.delta.chunk import model_inputs
from fla_book.checks.recurrences.delta.forward import delta_inputs
from fla_book.checks.recurrences.linear.backward import assert_gradients_match, attention_example
from fla_book.checks.recurrences.linear.forward import with_decays
from fla_book.ops.common.l2norm import l2norm_ref
from fla_book.ops.common.memory import load, slot_and_channels, store_if_wanted
from fla_book.ops.common.pools import has_pool
from fla_book.ops.common.varlen import clear_tail, count_sequences, sequence_bounds
from fla_book.ops.recurrences.delta.chunk import (
    DELTA_INPUTS,
    DeltaFlags,
    call_delta,
    checked_delta,
    chunk_delta_rule,
    chunk_gated_delta_rule,
    delta_gradients,
)
from fla_book.ops.recurrences.delta.gates import DeltaInputs, load_gates
from fla_book.ops.recurrences.delta.reference import chunk_delta_rule_ref, chunk_gated_delta_rule_ref
from fla_book.ops.recurrences.delta.wy import NORM_EPS, Delta, for_kernels, group_size
from fla_book.ops.recurrences.driver import Outputs
from fla_book.ops.recurrences.states import (
    StepStates,
    into_pool,
    leave_state,
    own_states,
    pooled_states,
    require_state_pool,
    state_tile,
    turned,
)
from fla_book.ops.recurrences.windows import token_stride
from fla_book.runtime import (
    Call,
    accumulator,
    cdiv,
    check_bounds,
    contiguous,
    in_dtype_of,
    is_traced,
    jit,
    next_power_of_2,
    operator,
    pool_operator,
    unless_empty,
)

# %% [markdown]
# ## The problem
#
# A model reads its prompt with the chunked form, which is called *prefill*, and keeps the final state. Each new token
# then takes one step from that state, which is called *decoding*. The cost of a step does not depend on how long the
# text has grown.

# %% tags=["figure"]
lab.draw_boxes(
    "A prompt is read in chunks, and its state is handed to single steps",
    {
        "The prompt, by chunks": [
            lab.Boxes(["chunk"] * 3, 0, width=3),
            lab.Boxes(["S"], 3),
            lab.Boxes([""] * 3, width=2),
        ],
        "The reply, by steps": [lab.Boxes([""] * 3, width=3), lab.Boxes(["S"], 3), lab.Boxes(["step"] * 3, 1, width=2)],
    },
)

# %% [markdown]
# There is nothing to derive, since a step is the rule as [we first wrote it](01_wy_representation.py), and
# [the reference](03_delta_rule.py#Reference) is that of the chunked form.
#
# $$
# \begin{aligned}
# S &\leftarrow e^g\, S, \\
# u &= \beta\, (v - S^\top k), \\
# S &\leftarrow S + k\, u^\top, \\
# o &= \text{scale} \cdot S^\top q .
# \end{aligned}
# $$
#
# ## The cost
#
# In each step the state comes from HBM and goes back. It is far larger than the token, and each of its elements takes
# only a few flops. So decoding is memory-bound, and should cost what a copy of the state does. We take the sizes of
# Qwen3-Next, a published model whose Gated DeltaNet layers have 32 value heads of 128 × 128, in groups of two. For 256
# sequences:

# %%
bytes_per_ms = lab.recorded("squared_relu_speed").machine.bytes_per_second / 1e3
state_bytes = 32 * 128 * 128 * 4
print(f"{256 * 2 * state_bytes / bytes_per_ms:.3f} ms, and {2000 * state_bytes / bytes_per_ms:.1f} µs for one sequence")


# %% [markdown]
# With few sequences the GPU needs less time than the host takes to launch a kernel. Normalising $q$ and $k$, or copying
# the keys of a group, would each add launches. So we write one kernel that does it all.
#
# ## A first kernel
#
# This is [linear attention's recurrent kernel](../2_linear_attention/01_recurrent_form.py), with one more read of the
# state. A column times $S$, summed down the rows, is a read. A column times a row is a write. Each program takes one
# sequence, which has one head.


# %%
@jit
def first_steps_kernel(input_ptrs, o_ptr, final_ptr, T, K: tl.constexpr, V: tl.constexpr):
    q_ptr, k_ptr, v_ptr, g_ptr, beta_ptr, initial_ptr = input_ptrs
    b, i, j = tl.program_id(0), tl.arange(0, K)[:, None], tl.arange(0, V)
    state = (b * K + i) * V + j
    S = tl.load(initial_ptr + state)
    for t in tl.range(b * T, (b + 1) * T):
        q, k, v = tl.load(q_ptr + t * K + i), tl.load(k_ptr + t * K + i), tl.load(v_ptr + t * V + j)
        S *= tl.exp(tl.load(g_ptr + t))
        u = tl.load(beta_ptr + t) * (v - tl.sum(k * S, axis=0))
        S += k * u[None, :]
        tl.store(o_ptr + t * V + j, tl.sum(q * S, axis=0))
    tl.store(final_ptr + state, S)


# %% [markdown]
# It has no scale, so we give the reference a scale of 1.

# %%
(q, k), v, initial = l2norm_ref(lab.randn(2, 3, 5, 1, 8)), lab.randn(3, 5, 1, 16), lab.randn(3, 1, 8, 16)
g, beta = -lab.randn(3, 5, 1).sigmoid(), lab.randn(3, 5, 1).sigmoid()
o, final = lab.unwritten(*v.shape), lab.unwritten(*initial.shape)
first_steps_kernel[(3,)]((q, k, v, g, beta, initial), o, final, 5, K=8, V=16)
expected_o, expected_final = chunk_gated_delta_rule_ref(q, k, v, g, beta, 1.0, initial, output_final_state=True)
lab.assert_close(o, expected_o)
lab.assert_close(final, expected_final)

# %% [markdown]
# ## The kernel
#
# The kernel that ships takes [any sequences and states](../2_linear_attention/03_states.py), and adds five things.
#
# - **Columns.** No column of $S$ depends on another, so a program holds only some, and more SMs have work.
# - **Pipelining.** No address depends on the state, so the next tokens load during a step.
# - **No other launch.** It takes the chunked form's gates, groups and strides. A program has all of $q$ and $k$, so it
#   normalises them itself, unless `EPS` is `None`.
# - **A transposed state** is read as it lies, since a copy would triple the cost of a step.
# - **A pool.** A server's states can be
#   [updated where they lie](../2_linear_attention/10_gla_operators.py#Where-the-states-are).


# %% tags=["ops"] module="recurrences.delta.recurrent"
@jit(do_not_specialize=["given", "T"])
def delta_rule_recurrent_kernel(
    inputs: tl.tuple,
    strides: tl.tuple,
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
    EPS: tl.constexpr,
    TOP: tl.constexpr,
    V_FIRST: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    q_stride, k_stride, v_stride = strides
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
        t = tl.cast(token, tl.int64)
        q = load(inputs.q, t * q_stride + h // GROUP * K + i, i < K, ACC)
        k = load(inputs.k, t * k_stride + h // GROUP * K + i, i < K, ACC)
        v = load(inputs.v, t * v_stride + h * V + j, j < V, ACC)
        gates = load_gates(inputs, t, h, h < H, H, TOP, ACC)
        if EPS is not None:
            q, k = q / tl.sqrt(tl.sum(q * q) + EPS), k / tl.sqrt(tl.sum(k * k) + EPS)
        if inputs.g is not None:
            S *= tl.exp(gates.g)

        u = gates.beta * (v - tl.sum(k[:, None] * S, axis=0))
        S += k[:, None] * u[None, :]
        store_if_wanted(outputs.o, (t * H + h) * V + j, scale.to(ACC) * tl.sum(q[:, None] * S, axis=0), j < V)
    leave_state(outputs.final, pool, state, S, inside)


def run_delta_steps(inputs: DeltaInputs, states: StepStates, cu_seqlens: Tensor | None, options: Delta) -> Tensor:
    k, v = inputs.k, inputs.v
    N, (B, T, H, V), K = count_sequences(v, cu_seqlens), v.shape, k.shape[3]
    check_bounds(cu_seqlens, total=T)
    o = v.new_empty(B, T, H, V)
    if not is_traced(v):
        inputs, BK = for_kernels(inputs), next_power_of_2(K)
        warps = 2 if states.pool is None else 4  # a program first waits for its row's index, so let it do more
        BV, strides = min(next_power_of_2(V), 2048 * warps // BK), tuple(map(token_stride, inputs[:3]))
        outputs = Outputs(*unless_empty(o, states.final))
        pointers = inputs, strides, states.initial, outputs, states.pool, contiguous(cu_seqlens)
        sizes = group_size(k, v), H, K, V, BK, BV
        choices = NORM_EPS if options.normalise else None, options.beta_top, options.v_first, accumulator(v.dtype)
        grid = (N * H * cdiv(V, BV),)
        delta_rule_recurrent_kernel[grid](*pointers, options.scale, states.given, T, *sizes, *choices, num_warps=warps)
        clear_tail(cu_seqlens, o)
    return o


# %% [markdown]
# ### Borrowing a backward
#
# This operator computes the same function as the chunked one, so it can use the same backward. It has no $X$ or $W$ to
# save, and leaves the backward to make them.


# %% tags=["ops"] module="recurrences.delta.recurrent"
@operator
def delta_by_steps(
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
) -> tuple[Tensor, Tensor]:
    states = own_states(k, v, initial, cu_seqlens, options.keep_final, options.v_first)
    return run_delta_steps(DeltaInputs(q, k, v, g, beta, A_log, dt_bias), states, cu_seqlens, options), states.final


@pool_operator
def delta_in_pool(
    inputs: list[Tensor | None], pool: Tensor, indices: Tensor, cu_seqlens: Tensor | None, options: Delta
) -> Tensor:
    return run_delta_steps(DeltaInputs._make(inputs), pooled_states(pool, indices), cu_seqlens, options)


@delta_by_steps.backward(saving=[*DELTA_INPUTS, "cu_seqlens"], outputs=["o", "final"])
def step_gradients(call: Call, do: Tensor | None, dfinal: Tensor | None) -> Any:
    return delta_gradients(call, [None, None, None], do, dfinal)


def checked_delta_steps(
    inputs: DeltaInputs, scale: float | None, states: Any, cu_seqlens: Tensor | None, flags: DeltaFlags
) -> tuple[Tensor, Tensor | None]:
    (q, k, v, *gates), (initial, pool, indices) = inputs, states
    options = checked_delta(inputs, scale, initial, cu_seqlens, flags)
    if not has_pool(pool, indices, initial):
        return call_delta(delta_by_steps, inputs, initial, cu_seqlens, options)
    require_state_pool(pool, indices, k, v, cu_seqlens, options.v_first)
    return delta_in_pool([*in_dtype_of(v, q, k), v, *gates], pool, indices, cu_seqlens, options), None


# %% [markdown]
# The gated function takes `g` and `beta` by keyword only. fla has other arguments between them, so a call by position
# would mean something else there.


# %% tags=["api"] module="recurrences.delta.recurrent"
def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    g: Tensor | None,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    state_pool: Tensor | None = None,
    state_indices: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_gated_delta_rule` one token at a time, for decoding. Its backward pass is the chunked one.

    With `state_pool` in place of `initial_state`, sequence n starts from its row `state_indices[n]`, and overwrites
    it. A negative index marks padding. The call then returns no state, and has no gradient.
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
    states = initial_state, state_pool, state_indices
    return checked_delta_steps(inputs, scale, states, cu_seqlens, flags)


def fused_recurrent_delta_rule(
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
    state_pool: Tensor | None = None,
    state_indices: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`fused_recurrent_gated_delta_rule` with no decay."""
    flags = DeltaFlags(output_final_state, use_qk_l2norm_in_kernel, state_v_first)
    states = initial_state, state_pool, state_indices
    return checked_delta_steps(DeltaInputs(q, k, v, None, beta), scale, states, cu_seqlens, flags)


def fused_recurrent_gated_delta_rule_ref(
    q: Tensor, k: Tensor, v: Tensor, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    """`fused_recurrent_gated_delta_rule` in plain PyTorch."""
    return chunk_gated_delta_rule_ref(q, k, v, **kwargs)


def fused_recurrent_delta_rule_ref(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    """`fused_recurrent_delta_rule` in plain PyTorch."""
    return chunk_delta_rule_ref(*args, **kwargs)


# %% [markdown]
# ## Checks
#
# The first check has the cases of the chunked form, with fewer tokens. The second is how a model uses the two: a prompt
# by chunks, and then single tokens, must give what the reference gives in one go.


# %% tags=["checks"] module="recurrences.delta.recurrent"
@lab.check(
    lab.case(shape=(2, 20, 1, 20, 7), scale=0.3),
    lab.case(shape=(1, 3, 1, 128, 64), dtype=BF16),
    lab.case(shape=(1, 12, 1, 8, 12), lengths=[0, 8, 1, 3, 0], g=None),
    lab.case(shape=(1, 5, 4, 8, 12), group=2, use_qk_l2norm_in_kernel=True),
    lab.case(shape=(2, 1, 4, 8, 12), group=2, as_models_call=True),
    lab.case(shape=(1, 6, 2, 16, 16), lengths=[2, 0, 3], as_models_call=True),
    lab.full_size(shape=(64, 1, 32, 128, 128), dtype=BF16, group=2, as_models_call=True),
    lab.full_size(shape=(64, 1, 32, 128, 128), dtype=BF16, group=2, use_qk_l2norm_in_kernel=True),
    *(lab.full_size(shape=(1, 200, 16, K, V), dtype=BF16) for K, V in [(16, 16), (64, 64), (256, 256), (100, 201)]),
)
def steps_match_reference(**options: Any) -> None:
    assert_gradients_match(fused_recurrent_gated_delta_rule, chunk_gated_delta_rule_ref, model_inputs(**options))


def prefill_then_decode(initial_state: Tensor, **inputs: Any) -> tuple[Tensor, Tensor]:
    tokens = ["q", "k", "v", "g", "beta"]
    prompt, reply = ({name: inputs[name][:, part] for name in tokens} for part in (slice(35), slice(35, None)))
    first, S = chunk_gated_delta_rule(**inputs | prompt, initial_state=initial_state)
    decode = in_pieces(fused_recurrent_gated_delta_rule, [1, 1, 0, 2], tokens, "initial_state")
    rest, S = decode(**inputs | reply, initial_state=S)
    return torch.cat([first, rest], dim=1), S


@lab.check(lab.case(decays=(-0.01, -0.03)), lab.case(decays=(0, -0.01, -5, -27, -math.inf)))
def decoding_continues_a_prompt(decays: tuple[float, ...]) -> None:
    inputs = with_decays(delta_inputs((1, 39, 1, 8, 5)), decays)
    assert_gradients_match(prefill_then_decode, chunk_gated_delta_rule_ref, inputs)


@lab.check()
def steps_pass_gradcheck() -> None:
    lab.assert_gradcheck(fused_recurrent_gated_delta_rule, **delta_inputs((1, 5, 1, 3, 2), torch.float64, [2, 0, 3]))


# %%
lab.run(steps_match_reference, decoding_continues_a_prompt, steps_pass_gradcheck)

# %% [markdown]
# The norm's $\varepsilon$ shows only in very short vectors, so they get a check of their own.


# %% tags=["checks"] module="recurrences.delta.recurrent"
@lab.check()
def steps_normalise_short_vectors() -> None:
    inputs = delta_inputs((1, 3, 1, 8, 5), use_qk_l2norm_in_kernel=True, initial_state=None)
    short = {name: 1e-3 * inputs[name] for name in ("q", "k")}
    assert_gradients_match(fused_recurrent_gated_delta_rule, chunk_gated_delta_rule_ref, inputs | short)


# %%
lab.run(steps_normalise_short_vectors)

# %% [markdown]
# We wrote both the kernels and the reference, so they could share a misunderstanding. The package's tests therefore
# also compare them with the PyTorch code of Qwen3-Next in the `transformers` library. One thing that it settles is
# which value heads share a key. They are neighbours: four value heads use the keys 0, 0, 1, 1. Dealing them out as 0,
# 1, 0, 1 gives other results.

# %%
inputs = delta_inputs((1, 5, 4, 8, 8), group=2)
in_turn = inputs | {name: inputs[name].repeat(1, 1, 2, 1) for name in ("q", "k")}
with lab.rejected():
    lab.assert_close(fused_recurrent_gated_delta_rule(**in_turn)[0], chunk_gated_delta_rule_ref(**inputs)[0])

# %% [markdown]
# The examples for the contract cover these two functions, and the last chapter's two.


# %% tags=["checks"] module="recurrences.delta.recurrent"
def plain_gates(sample: lab.Sample) -> dict[str, Any]:
    group = sample.choose(1, 1, 2) if sample.H < 32 else 1
    arguments = attention_example(sample, group)
    normalise = sample.choose(False, True) and arguments["k"].shape[3] > 4  # a shorter key's gradient cancels
    k = arguments["k"] if normalise else sample.adjusted(arguments["k"], l2norm_ref)
    beta = sample.adjusted(sample.tokens(group * sample.H), torch.sigmoid)
    arguments |= {"k": k, "beta": beta, "use_qk_l2norm_in_kernel": normalise}
    if sample.choose(False, True):
        state = turned(arguments["initial_state"], True)
        arguments |= {"initial_state": contiguous(state), "state_v_first": True}
    return arguments


@lab.example(chunk_gated_delta_rule, chunk_gated_delta_rule_ref, roundings=4, chunkwise=True)
def gated_delta_example(sample: lab.Sample) -> dict[str, Any]:
    arguments = plain_gates(sample)
    if sample.choose(False, True) and sample.dtype.itemsize > 2:  # a head's one sum for A_log can cancel in 16 bits
        H = arguments["v"].shape[2]
        A_log = sample.adjusted(sample.parameter(H), lambda x: x.sigmoid() - 3)
        arguments |= {"use_gate_in_kernel": True, "A_log": A_log, "dt_bias": sample.choose(None, sample.parameter(H))}
        arguments |= {"use_beta_sigmoid_in_kernel": True}
    return arguments


@lab.example(chunk_delta_rule, chunk_delta_rule_ref, roundings=4, chunkwise=True)
def delta_example(sample: lab.Sample) -> dict[str, Any]:
    return {name: value for name, value in plain_gates(sample).items() if name != "g"}


BY_STEPS: Any = {"roundings": 4, "stepwise": True, "chunkwise": True}


@lab.example(fused_recurrent_gated_delta_rule, fused_recurrent_gated_delta_rule_ref, **BY_STEPS)
def gated_steps_example(sample: lab.Sample) -> dict[str, Any]:
    return gated_delta_example.arguments(sample)


@lab.example(fused_recurrent_delta_rule, fused_recurrent_delta_rule_ref, **BY_STEPS)
def steps_example(sample: lab.Sample) -> dict[str, Any]:
    return delta_example.arguments(sample)


# %% [markdown]
# ## Performance
#
# We time one step, with the norm. The alternative is the chunked form on that one token.


# %% tags=["checks"] module="recurrences.delta.recurrent"
@lab.benchmark("One gated delta step, B × 1 × 32 × 128", sizes=[1, 4, 16, 64, 256, 1024], decodes=True)
def delta_decoding_speed(B: int = 256) -> lab.Workload:
    inputs = delta_inputs((B, 1, 32, 128, 128), BF16, group=2, use_qk_l2norm_in_kernel=True)
    return lab.Workload(
        fused_recurrent_gated_delta_rule,
        chunk_gated_delta_rule_ref,
        inputs,
        least_bytes=2 * inputs["initial_state"].nbytes + 3 * inputs["v"].nbytes,
        peers=lab.installed_peer("fla.ops", "fused_recurrent_gated_delta_rule"),
        alternatives={"by chunks": chunk_gated_delta_rule},
    )


# %%
lab.show(delta_decoding_speed)

# %% [markdown]
# With many sequences a step is near the speed of a copy. With sixteen or fewer the time hardly changes, because it is
# the host's, and a server would put the step in a CUDA graph. Chunks are about four times as slow on a single token.
# But their time grows far more slowly with the length, so use them for prompts.
#
# ## Takeaways
#
# - Chunks and steps are two ways to compute one function, so they can share a state, a reference and a backward.
# - Decoding is a copy of the state. With few sequences, what counts is the number of launches.
# - Check your conventions against code that someone else wrote.
#
# ## Exercises
#
# **1.** A server pads some rows of its batch with a dummy token. Which $g$ and $\beta$ leave those states exactly as
# they were?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# Both zero. The factor is then 1, and the correction is 0. If the kernel applies the gates, pass logits of $-\infty$.
#
# </details>

# %% tags=["solution"]
# The solution to exercise 1, in code
inputs = delta_inputs((2, 1, 2, 8, 8))
_, S = fused_recurrent_gated_delta_rule(**inputs | {"g": 0 * inputs["g"], "beta": 0 * inputs["beta"]})
assert torch.equal(S, inputs["initial_state"])
inputs = model_inputs(shape=(2, 1, 2, 8, 8), as_models_call=True)
_, S = fused_recurrent_gated_delta_rule(**inputs | {name: inputs[name] - math.inf for name in ("g", "beta")})
assert torch.equal(S, inputs["initial_state"])

# %% [markdown]
# **2.** A state in `bfloat16` would halve the time of a step. What would become of an old entry under a slow decay,
# such as $g = -0.001$?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# It would never fade. Neighbouring `bfloat16` numbers are at least 0.39% apart, so a change of 0.1% is rounded away at
# every step. After 1,000 steps the entry should have shrunk to $1/e$ of its size, and it has not moved.
#
# </details>

# %% tags=["solution"]
# The solution to exercise 2, in code
S = lab.randn(8, 8, dtype=BF16)
assert torch.equal((math.exp(-0.001) * S.float()).to(BF16), S)

# %% [markdown]
# **3.** Write a whole operator: the plain delta rule by steps, with a backward kernel of its own. A step is
# $e = v - S^\top k$, then $S \leftarrow S + \beta\, k\, e^\top$, then $o = S^\top q$. Each program takes one sequence
# of one head. `q` and `k` are `[B, T, K]`, `v`, `o` and `e` are `[B, T, V]`, `beta` is `[B, T]`, and the states are
# `[B, K, V]`.
#
# The backward needs every state, but may save only the last one, and the errors. With no decay that is enough, since a
# step can be undone. Derive each gradient by going back through the three lines, and return that of the initial state
# too. The stub has the host code, and `lab.assert_matches_reference` is the judge.


# %%
# The checker of exercise 3. Run it before the cell below.
@lab.exercise(hint="The key is used twice: it writes to the new state, and reads the old. Undo the write in between.")
def a_whole_delta_rule(function):
    def reference(q, k, v, beta, initial):
        one_head = (each[:, :, None] for each in (q, k, v, beta))
        return chunk_delta_rule_ref(*one_head, 1.0, initial[:, None])[0][:, :, 0]

    (q, k), v, beta = l2norm_ref(lab.randn(2, 3, 5, 8)), lab.randn(3, 5, 16), lab.randn(3, 5).sigmoid()
    lab.assert_matches_reference(function, reference, q=q, k=k, v=v, beta=beta, initial=lab.randn(3, 8, 16))


# %% tags=["exercise"]
@jit
def my_forward_kernel(input_ptrs, output_ptrs, T, K: tl.constexpr, V: tl.constexpr):
    q_ptr, k_ptr, v_ptr, beta_ptr, initial_ptr = input_ptrs
    o_ptr, e_ptr, final_ptr = output_ptrs
    # Load the state. For each token, store e and o. Store the last state.


@jit
def my_backward_kernel(saved_ptrs, do_ptr, gradient_ptrs, T, K: tl.constexpr, V: tl.constexpr):
    q_ptr, k_ptr, beta_ptr, e_ptr, final_ptr = saved_ptrs
    dq_ptr, dk_ptr, dv_ptr, dbeta_ptr, dinitial_ptr = gradient_ptrs
    # Start from the last state, with a dS of zeros. For each token, from the last to the first:
    #   go back through the output, and store dq;
    #   go back through the write, undo it, and store dbeta and dv;
    #   go back through the error, and store dk.
    # Store dS.


def joined_to_pytorch(forward_kernel, backward_kernel):
    @operator
    def small_delta_rule(
        q: Tensor, k: Tensor, v: Tensor, beta: Tensor, initial: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        (B, T, K), V = k.shape, v.shape[2]
        outputs = tuple(lab.unwritten(*each.shape) for each in (v, v, initial))
        forward_kernel[(B,)](tuple(map(contiguous, (q, k, v, beta, initial))), outputs, T, K, V)
        return outputs

    saved = "q", "k", "beta", "e", "final"

    @small_delta_rule.backward(saving=saved, outputs=["o"], by_products=["e", "final"])
    def small_delta_gradients(call, do):
        (B, T, K), V = call.k.shape, do.shape[2]
        found = {name: lab.unwritten(*getattr(call, name).shape) for name in ("q", "k", "v", "beta", "initial")}
        backward_kernel[(B,)](tuple(map(contiguous, call.values(*saved))), do.contiguous(), (*found.values(),), T, K, V)
        return found

    return lambda **inputs: small_delta_rule(**inputs)[0]


a_whole_delta_rule.attempt(joined_to_pytorch(my_forward_kernel, my_backward_kernel))

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# The output gives $dq = S\, do$, and adds $q\, do^\top$ to $dS$. The write gives $du = dS^\top k$ for its correction
# $u = \beta\, e$. So $d\beta = du \cdot e$, and $dv = de = \beta\, du$. Subtracting $k\, u^\top$ brings the old $S$
# back. Then $dk = dS\, u - S\, dv$, and last, the error takes $k\, dv^\top$ from $dS$.
#
# A decay could not be undone so: dividing by a small factor would magnify the state's rounding errors.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 3, in code
@jit
def small_forward_kernel(input_ptrs, output_ptrs, T, K: tl.constexpr, V: tl.constexpr):
    q_ptr, k_ptr, v_ptr, beta_ptr, initial_ptr = input_ptrs
    o_ptr, e_ptr, final_ptr = output_ptrs
    b, i, j = tl.program_id(0), tl.arange(0, K)[:, None], tl.arange(0, V)
    S = tl.load(initial_ptr + (b * K + i) * V + j)
    for t in tl.range(b * T, (b + 1) * T):
        k = tl.load(k_ptr + t * K + i)
        e = tl.load(v_ptr + t * V + j) - tl.sum(k * S, axis=0)
        S += tl.load(beta_ptr + t) * k * e[None, :]
        tl.store(e_ptr + t * V + j, e)
        tl.store(o_ptr + t * V + j, tl.sum(tl.load(q_ptr + t * K + i) * S, axis=0))
    tl.store(final_ptr + (b * K + i) * V + j, S)


@jit
def small_backward_kernel(saved_ptrs, do_ptr, gradient_ptrs, T, K: tl.constexpr, V: tl.constexpr):
    q_ptr, k_ptr, beta_ptr, e_ptr, final_ptr = saved_ptrs
    dq_ptr, dk_ptr, dv_ptr, dbeta_ptr, dinitial_ptr = gradient_ptrs
    b, i, j = tl.program_id(0), tl.arange(0, K), tl.arange(0, V)
    state = (b * K + i[:, None]) * V + j
    S, dS = tl.load(final_ptr + state), tl.zeros([K, V], tl.float32)
    for back in tl.range(0, T):
        t = (b + 1) * T - 1 - back
        q, k = tl.load(q_ptr + t * K + i)[:, None], tl.load(k_ptr + t * K + i)[:, None]
        beta, e, do = tl.load(beta_ptr + t), tl.load(e_ptr + t * V + j), tl.load(do_ptr + t * V + j)[None, :]
        tl.store(dq_ptr + t * K + i, tl.sum(S * do, axis=1))
        dS += q * do

        du = tl.sum(k * dS, axis=0)
        u, dv = beta * e, beta * du
        S -= k * u[None, :]
        tl.store(dbeta_ptr + t, tl.sum(du * e))
        tl.store(dv_ptr + t * V + j, dv)

        tl.store(dk_ptr + t * K + i, tl.sum(dS * u[None, :] - S * dv[None, :], axis=1))
        dS -= k * dv[None, :]
    tl.store(dinitial_ptr + state, dS)


a_whole_delta_rule.verify(joined_to_pytorch(small_forward_kernel, small_backward_kernel))

# %% [markdown]
# ## Sources
#
# - The steps are those of Imanol Schlag, Kazuki Irie and Jürgen Schmidhuber's
#   [Linear Transformers Are Secretly Fast Weight Programmers](https://arxiv.org/abs/2102.11174), with the decay of
#   [Gated Delta Networks](https://arxiv.org/abs/2412.06464), by Songlin Yang, Jan Kautz and Ali Hatamizadeh.
# - The sizes, and the outside reference, are from the Qwen3-Next model in Hugging Face's
#   [`transformers`](https://github.com/huggingface/transformers).
# - The functions' names and arguments are [fla's](https://github.com/fla-org/flash-linear-attention).
