# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # The DPLR rule, token by token
#
# **Needs:** [States for any input](../2_linear_attention/03_states.py);
# [The delta rule and its WY representation](../3_delta_rules/01_wy_representation.py).
#
# Linear attention adds to its state, and the delta rule corrects it. This part builds the most general rule in the
# book, which has both as special cases, and is the one that RWKV-7 uses. This chapter derives it, and writes its
# recurrent kernel, with which a model decodes. The [next chapter](02_dplr_recurrent_backward.py) adds the backward
# pass, and the public functions.

# %%
import functools
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP16, FP32
from fla_book.checks.recurrences.linear.forward import assert_outputs_match
from fla_book.ops.common.l2norm import l2norm_ref
from fla_book.ops.common.memory import load, slot_and_channels, store_if_wanted
from fla_book.ops.common.varlen import clear_tail, count_sequences, each_sequence, sequence_bounds, with_zero_tail
from fla_book.ops.recurrences.arguments import default_scale, require_recurrence
from fla_book.ops.recurrences.delta.reference import chunk_gated_delta_rule_ref
from fla_book.ops.recurrences.states import (
    StepStates,
    into_pool,
    leave_state,
    own_states,
    returned_state,
    starting_state,
    state_tile,
    turned,
)
from fla_book.runtime import accumulator, accumulator_dtype, all_contiguous, cdiv, check_bounds, contiguous, count_sms
from fla_book.runtime import is_traced, jit, next_power_of_2, require_flag, unless_empty

# %% [markdown]
# ## From the delta rule to DPLR
#
# Here is a step of the gated delta rule, with its correction multiplied out. The state fades, loses part of the old
# value under the key, and gains part of the new one:
#
# $$
# S \leftarrow e^g\, S - \beta\, k\, (e^g\, S^\top k)^\top + \beta\, k\, v^\top .
# $$
#
# Two changes lead from that to the general rule.
#
# **A decay for each row.** As GLA does, give each row of the state a decay $w_i$ of its own, so that row $i$ shrinks by
# the factor $e^{w_i}$ at each step.
#
# **Three vectors for one.** The key plays three parts: where to read the old value, where to take it away, and where to
# write the new one. Let these be three separate vectors, $a$, $b$ and $k$, which take in the signs and the rates. With
# a query for the output, this is the whole rule:
#
# $$
# \begin{aligned}
# u_t &= S_{t-1}^\top\, a_t, \\
# S_t &= \operatorname{diag}(e^{w_t})\, S_{t-1} + b_t\, u_t^\top + k_t\, v_t^\top, \\
# o_t &= \text{scale} \cdot S_t^\top\, q_t .
# \end{aligned}
# $$
#
# Beware that $u$ was the correction in the delta rule. Here it is the *old value*. Mind the order, too: $u$ is read
# *before* the state fades, and the output $o$ is read *after* the write.

# %% tags=["figure"]
lab.draw_flow(
    "One step: the old state is read and faded, two outer products are added, and the new state is read",
    [
        [lab.Step("the state before token t", 0, 7.8, 3)],
        [lab.Step("fade by exp(w)", 0, 3.7, inputs={1.85: ""}), lab.Step("read with a", 4.1, 7.8, inputs={5.95: ""})],
        [lab.Step("write u under b", 4.1, 7.8, inputs={5.95: "u"}), lab.Step("write v under k", 8.2, 12)],
        [lab.Step("their sum: the state after token t", 0, 12, 3, {1.85: "", 5.95: "", 10.1: ""})],
        [lab.Step("read with q, to get o", 3, 9, inputs={6: ""})],
    ],
)

# %% [markdown]
# Put $u$ back into the second line, and the old state is multiplied by the $K \times K$ matrix
# $\operatorname{diag}(e^w) + b\, a^\top$. It is a diagonal matrix plus one of rank one, which gives the rule its name:
# *diagonal plus low rank*, or DPLR. We never form that matrix, since multiplying by it would take $K$ times the work.
#
# The reference is the three lines in a loop. It can also run from the last token to the first, for models that read
# both ways. As before, `each_sequence` extends it to packed input.


# %% tags=["ops"] module="recurrences.dplr.reference"
def dplr_steps(v: Tensor, q: Tensor, k: Tensor, a: Tensor, b: Tensor, w: Tensor, S: Tensor, reverse: bool) -> Any:
    tokens = list(zip(*(each.unbind(1) for each in (q, k, v, a, b, w)), strict=True))
    direction, outputs = -1 if reverse else 1, []
    for q_t, k_t, v_t, a_t, b_t, w_t in tokens[::direction]:
        u = (a_t[..., None] * S).sum(-2)
        S = w_t[..., None].exp() * S + b_t[..., None] * u[..., None, :] + k_t[..., None] * v_t[..., None, :]
        outputs.append((q_t[..., None] * S).sum(-2))
    return torch.stack(outputs[::direction], dim=1) if outputs else v, S


# %% [markdown]
# The public reference has fla's arguments, where $w$ is called `gk`.


# %% tags=["api"] module="recurrences.dplr.reference"
def fused_recurrent_dplr_delta_rule_ref(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    gk: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    state_v_first: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`fused_recurrent_dplr_delta_rule` in plain PyTorch."""
    S = starting_state(k, v, turned(initial_state, state_v_first), cu_seqlens)
    tensors = [each.to(S.dtype) for each in (v, q, k, a, b, gk)]
    o, S = each_sequence(functools.partial(dplr_steps, reverse=reverse), tensors, S, cu_seqlens)
    return (default_scale(scale, k.shape[3]) * o).to(v.dtype), returned_state(S, output_final_state, state_v_first)


# %% [markdown]
# ## The rules that it contains
#
# | Rule | $w$, for each row | $a$ | $b$ | It writes $v$ under |
# |---|---|---|---|---|
# | RetNet, Mamba-2 | The same $g$ | 0 | 0 | $k$ |
# | GLA | Its own | 0 | 0 | $k$ |
# | DeltaNet | 0 | $-k$ | $\beta\, k$ | $\beta\, k$ |
# | Gated DeltaNet | The same $g$ | $-e^g\, k$ | $\beta\, k$ | $\beta\, k$ |
# | [KDA](../3_delta_rules/10_kda.py) | Its own | $-e^w \odot k$ | $\beta\, k$ | $\beta\, k$ |
#
# The last two read after the state has faded, which is why their $a$ has the decay's factor. Here is Gated DeltaNet's
# row on numbers, against [that rule's own reference](../3_delta_rules/03_delta_rule.py#Reference). The keys are given
# length one by [`l2norm_ref`](../1_triton/07_l2_norm.py).

# %%
q, k, v = l2norm_ref(lab.randn(3, 1, 6, 2, 4, dtype=torch.float64))
beta, rate_of_fading = lab.randn(2, 1, 6, 2, 1, dtype=torch.float64).sigmoid()
g = -rate_of_fading

o, _ = fused_recurrent_dplr_delta_rule_ref(q, beta * k, v, a=-g.exp() * k, b=beta * k, gk=g.expand_as(k))
expected, _ = chunk_gated_delta_rule_ref(q, k, v, g=g[..., 0], beta=beta[..., 0])
lab.assert_close(o, expected)

# %% [markdown]
# ## RWKV-7 is one case
#
# RWKV-7 calls its query $r$, and erases in a direction $\kappa$ of length one, which need not be its key. Its rate
# $\alpha$ plays the part of $\beta$, but scales only what is erased. It is a vector, with a number for each feature:
#
# $$
# q = r, \qquad a = -\kappa, \qquad b = \kappa\, \alpha \quad \text{(elementwise)} .
# $$
#
# In code $\kappa$ is `kk`. Beware that fla's name for the rate $\alpha$ is `a`, which is not the $a$ above.


# %% tags=["api"] module="recurrences.dplr.reference"
def fused_mul_recurrent_rwkv7_ref(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    kk: Tensor,
    a: Tensor,
    scale: float | None = 1.0,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    state_v_first: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`fused_mul_recurrent_rwkv7` in plain PyTorch."""
    kk, a = with_zero_tail(kk, cu_seqlens), with_zero_tail(a, cu_seqlens)
    b = kk.to(accumulator_dtype(v.dtype)) * a
    options = scale, initial_state, output_final_state, reverse, cu_seqlens
    return fused_recurrent_dplr_delta_rule_ref(r, k, v, -kk, b, w, *options, state_v_first=state_v_first)


# %% [markdown]
# The model's authors publish their own kernels, in RWKV-LM. Those compute the same thing in other conventions, and
# mixing the two gives numbers that look plausible and are wrong.
#
# | | Here, and in fla | In RWKV-LM's `wkv7` kernel |
# |---|---|---|
# | The decay factor | $e^{w}$ | $e^{-e^{w}}$, so pass us `-w.exp()` |
# | From the linear map's output $x$ | $w = -e^{-1/2}\, \text{sigmoid}(x)$ | $w = -\text{softplus}(-x) - 1/2$ |
# | The state | $K \times V$, read as $S^\top r$ | $V \times K$, read as $S\, r$, so pass us `state.mT` |
# | The update's last two terms | $b\, a^\top S + k\, v^\top$ | $S\, a\, b^\top + v\, k^\top$ |
# | The scale | $K^{-1/2}$ if it is `None` | There is none, so our RWKV-7 functions default to `scale=1.0` |
#
# Since $K = V$ in the model, no shape check can catch a transposed state. Here is one step in their conventions, and in
# ours.

# %%
r, x, k, v, a, b = lab.randn(6, 4, dtype=torch.float64)
their_state, their_w = lab.randn(4, 4, dtype=torch.float64), -torch.nn.functional.softplus(-x) - 0.5
after = their_state @ ((-their_w.exp()).exp().diag() + a.outer(b)) + v.outer(k)

w = -their_w.exp()
lab.assert_close(w, -(torch.e**-0.5) * x.sigmoid())
token = [each.view(1, 1, 1, 4) for each in (r, k, v, a, b, w)]
o, S = fused_recurrent_dplr_delta_rule_ref(*token, 1.0, their_state.mT[None, None], output_final_state=True)
lab.assert_close(o.flatten(), after @ r)
lab.assert_close(S[0, 0].mT, after)

# %% [markdown]
# ## The cost
#
# Two quite different cases matter. Decoding takes one token for each of many sequences.
# [As for the delta rule](../3_delta_rules/09_delta_decoding.py), it should cost just what copying the state would.
#
# On a *long sequence* the state can stay in registers throughout, and only the vectors move. The six inputs and $o$
# make seven passes. But each element of the state takes five instructions a step, counting a multiply-and-add as one:
# one for $u$, three for the update and one for $o$. None of them is a matmul that the tensor cores could take. An H100
# has 132 SMs, each of which does 128 such instructions in a cycle, at up to 1.98 GHz. With 64 heads of 64 × 64:

# %%
bytes_per_ms = lab.recorded("squared_relu_speed").machine.bytes_per_second / 1e3
print(f"Decoding 256 sequences: {256 * 64 * (2 * 64 * 64 * 4 + 7 * 64 * 2) / bytes_per_ms:.3f} ms of HBM")
print(f"8 × 4,096 tokens: {8 * 4096 * 64 * 7 * 64 * 2 / bytes_per_ms:.2f} ms of HBM", end=", ")
print(f"and {8 * 4096 * 64 * 5 * 64 * 64 / (132 * 128 * 1.98e6):.2f} ms of arithmetic")

# %% [markdown]
# So on a long sequence the kernel is compute-bound, under the lower roof of arithmetic that is not a matmul, and cannot
# reach the floor. And a wait within a step is paid $T$ times over, so we will remove what waits we can.
#
# ## A first kernel
#
# Start with one head of one sequence, in `float32`, and with $K$ and $V$ powers of two. One program holds the whole
# state. Its indices $i$ are a column and its $j$ a row, so the five vectors of length $K$ load as columns, and $v$ as a
# row. An outer product is then a plain `*`, and a read is a sum down the columns.


# %%
@jit
def first_dplr_kernel(inputs, initial_ptr, o_ptr, final_ptr, T, K: tl.constexpr, V: tl.constexpr):
    q_ptr, k_ptr, v_ptr, a_ptr, b_ptr, w_ptr = inputs
    i, j = tl.arange(0, K)[:, None], tl.arange(0, V)[None, :]
    S = tl.load(initial_ptr + i * V + j)
    for t in range(T):
        key, value = t * K + i, t * V + j
        q, k, v = tl.load(q_ptr + key), tl.load(k_ptr + key), tl.load(v_ptr + value)
        a, b, w = tl.load(a_ptr + key), tl.load(b_ptr + key), tl.load(w_ptr + key)
        u = tl.sum(a * S, axis=0, keep_dims=True)
        S = tl.exp(w) * S + b * u + k * v
        tl.store(o_ptr + value, tl.sum(q * S, axis=0, keep_dims=True))
    tl.store(final_ptr + i * V + j, S)


(q, k, a, b, w), v, S = lab.randn(5, 1, 9, 1, 8) / 3, lab.randn(1, 9, 1, 4), lab.randn(1, 1, 8, 4)
tokens, o, final = (q, k, v, a, b, -w.abs()), lab.unwritten(*v.shape), lab.unwritten(*S.shape)
first_dplr_kernel[(1,)](tokens, S, o, final, T=9, K=8, V=4)
for ours, exact in zip((o, final), fused_recurrent_dplr_delta_rule_ref(*tokens, 1.0, S, True), strict=True):
    lab.assert_close(ours, exact)

# %% [markdown]
# ## The kernel
#
# The kernel that ships has the same loop, and three additions.
#
# 1. **A program takes some of the columns.** They still never meet: $u_j$, $o_j$ and the update of column $j$ all use
#    only column $j$. So a program takes all $K$ rows and `BV` columns of one head's state.
# 2. **It takes any input:** any sizes and dtypes, packed sequences, and either direction.
# 3. **It does not wait for its loads.** We come to that last.
#
# `load_keys` loads the five columns, under a mask. When the flag `RATE` is set, the pointers for $a$ and $b$ hold
# RWKV-7's $\kappa$ and $\alpha$ instead, and we convert them here. That saves the caller a kernel that writes $a$ and
# $b$.


# %% tags=["ops"] module="recurrences.dplr.recurrent"
@jit
def load_keys(
    ptrs: tl.tuple, place: tl.tensor, i: tl.tensor, K: tl.constexpr, RATE: tl.constexpr, ACC: tl.constexpr
) -> Any:
    q_ptr, k_ptr, a_ptr, b_ptr, w_ptr = ptrs
    at, inside = place * K + i, i < K
    q, k = load(q_ptr, at, inside, ACC), load(k_ptr, at, inside, ACC)
    a, b = load(a_ptr, at, inside, ACC), load(b_ptr, at, inside, ACC)
    if RATE:
        a, b = -a, a * b
    return q[:, None], k[:, None], a[:, None], b[:, None], tl.exp(load(w_ptr, at, inside, ACC))[:, None]


# %% [markdown]
# `place_at` finds the [place](../2_linear_attention/03_states.py) for a given step, counting from either end.


# %% tags=["ops"] module="recurrences.dplr.recurrent"
@jit
def place_at(
    step: tl.tensor, first: tl.tensor, stop: tl.tensor, h: tl.tensor, H: tl.constexpr, REVERSE: tl.constexpr
) -> Any:
    return (stop - 1 - step if REVERSE else first + step) * H + h


# %% [markdown]
# The kernel can also write $u$, and a copy of the state every $C$ steps. Those are for the next chapter, and cost
# nothing while their pointers are `None`. The same holds for
# [a server's `pool`](../2_linear_attention/10_gla_operators.py#Where-the-states-are). Notice that `next_v` is
# loaded a step early. `V_FIRST` reads a pool's states in the other layout.


# %% tags=["ops"] module="recurrences.dplr.recurrent"
@jit(do_not_specialize=["given", "T", "C"])
def dplr_recurrent_kernel(
    key_ptrs: tl.tuple,
    v_ptr: tl.tensor,
    initial_ptr: tl.tensor,
    o_ptr: tl.tensor,
    final_ptr: tl.tensor,
    u_ptr: tl.tensor,
    checkpoints_ptr: tl.tensor,
    cu_seqlens: tl.tensor,
    scale: tl.float64,
    given: tl.int64,
    T: tl.int64,
    C: tl.int64,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    RATE: tl.constexpr,
    REVERSE: tl.constexpr,
    STAGES: tl.constexpr,
    ACC: tl.constexpr,
    V_FIRST: tl.constexpr = False,
    pool: tl.tuple = None,
) -> None:
    head, j = slot_and_channels(V, BV)
    n, h, i = head // H, head % H, tl.arange(0, BK)
    first, stop = sequence_bounds(cu_seqlens, n, T)
    state, inside = state_tile(head, i, j, K, V)
    if V_FIRST:
        state = (head * V + j[None, :]) * K + i[:, None]
    if pool is not None:
        state, inside, stop = into_pool(pool, (state, inside), o_ptr, head, j, first, stop, H, K, V)
    S = load(initial_ptr, state, inside & (n < given), ACC)
    v = load(v_ptr, place_at(0, first, stop, h, H, REVERSE) * V + j, (j < V) & (first < stop), ACC)
    for step in tl.range(0, stop - first, num_stages=STAGES):
        if checkpoints_ptr is not None and step & (C - 1) == 0:
            tl.store(checkpoints_ptr + state + (first + step) // C * H * K * V, S, mask=inside)
        place, next_place = place_at(step, first, stop, h, H, REVERSE), place_at(step + 1, first, stop, h, H, REVERSE)
        next_v = load(v_ptr, next_place * V + j, (j < V) & (step + 1 < stop - first), ACC)
        q, k, a, b, factor = load_keys(key_ptrs, place, i, K, RATE, ACC)

        u = tl.sum(a * S, axis=0)
        S = factor * S + b * u[None, :] + k * v[None, :]
        store_if_wanted(o_ptr, place * V + j, scale.to(ACC) * tl.sum(q * S, axis=0), j < V)
        store_if_wanted(u_ptr, place * V + j, u, j < V)
        v = next_v
    leave_state(final_ptr, pool, state, S, inside)


# %% [markdown]
# ### Removing the waits
#
# Launched with the usual four warps, this kernel spends most of each step waiting. Four things shorten the wait.
#
# - **Software pipelining.** A load from HBM takes longer than a whole step's arithmetic. No address depends on the
#   state, so with `num_stages` the vectors of the next steps are already
#   [on their way](../1_triton/04_local_cumsum.py). The compiler does this only for loads of at least four bytes a
#   thread. Our piece of $v$ is smaller, so the kernel fetches `next_v` itself.
# - **One warp.** With 32 threads, a 64-element `bfloat16` vector has those four bytes a thread. And the two sums stay
#   within a warp, whose threads can exchange registers directly, where several warps would have to meet.
# - **Always load the state.** Triton decides which thread holds which element from the way a tile is loaded. A loaded
#   tile gives each thread four neighbouring columns, which share the work of converting $a_i$, $b_i$ and the rest, and
#   of the exponential. A tile from `tl.zeros` gives it one column, and nearly twice the instructions. This is why, with
#   no initial state, `states_or_none` has us load it all the same, under a mask that is false because `given` is 0.
# - **Narrower tiles for few heads.** A tile of 2,048 elements shares that work best. But an SM can advance four warps
#   in each cycle, and so needs four of our programs to be busy. When there are too few heads for that, we take narrower
#   tiles, which makes more programs and raises the occupancy.


# %% tags=["ops"] module="recurrences.dplr.recurrent"
class Tuning(NamedTuple):
    elements: int
    warps: int = 1
    stages: int = 4


def tune_recurrent(v: Tensor, state_elements: int) -> Tuning:
    return Tuning(min(max(next_power_of_2(state_elements // (4 * count_sms(v))), 512), 2048))


# %% [markdown]
# ### Launching
#
# `Recurrent` holds the options. `by_columns` works out the grid and the constants, which the next chapter needs too,
# and `run_recurrent` allocates the output and launches the kernel.


# %% tags=["ops"] module="recurrences.dplr.recurrent"
class Recurrent(NamedTuple):
    scale: float
    rate: bool
    reverse: bool
    keep_final: bool
    v_first: bool = False  # only a pool is taken that way, and other states are transposed


def by_columns(
    k: Tensor, v: Tensor, N: int, options: Recurrent, tuning: Tuning | None = None
) -> tuple[Any, dict[str, Any]]:
    """The grid and the constants of a kernel whose programs hold whole columns of a state."""
    (H, K), V, BK = k.shape[2:], v.shape[3], next_power_of_2(k.shape[3])
    tuning = tuning or tune_recurrent(v, N * H * K * V)
    BV = min(next_power_of_2(V), tuning.elements // BK)
    sizes = {"H": H, "K": K, "V": V, "BK": BK, "BV": BV, "ACC": accumulator(v.dtype)}
    flags = {"RATE": options.rate, "REVERSE": options.reverse, "STAGES": tuning.stages, "num_warps": tuning.warps}
    return (N * H * cdiv(V, BV),), sizes | flags


def run_recurrent(
    keys: Any,
    v: Tensor,
    states: StepStates,
    cu_seqlens: Tensor | None,
    options: Recurrent,
    tuning: Tuning | None = None,
) -> Tensor:
    """`keys` are q, k, a, b and w."""
    N, (B, T, H, V) = count_sequences(v, cu_seqlens), v.shape
    check_bounds(cu_seqlens, total=T)
    o = v.new_empty(B, T, H, V)
    if not is_traced(v):
        grid, constants = by_columns(keys[0], v, N, options, tuning)
        pointers = all_contiguous(keys), v.contiguous(), states.initial, o, *unless_empty(states.final), None, None
        others = contiguous(cu_seqlens), options.scale, states.given, T, 1
        dplr_recurrent_kernel[grid](*pointers, *others, **constants, V_FIRST=options.v_first, pool=states.pool)
        clear_tail(cu_seqlens, o)
    return o


# %% [markdown]
# `checked_recurrent` checks the tensors, under the caller's names for them, and then the options.


# %% fold="The checks of the arguments" tags=["ops"] module="recurrences.dplr.recurrent"
def checked_recurrent(
    keys: dict[str, Tensor],
    v: Tensor,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    asked: Any,
    v_first: bool = False,
) -> Recurrent:
    """`asked` is a `Recurrent` as the caller gave it. The result is safe to use."""
    require_recurrence(keys, v, initial_state, cu_seqlens, v_first=v_first)
    require_flag("reverse", asked.reverse)
    require_flag("output_final_state", asked.keep_final)
    return Recurrent(default_scale(asked.scale, keys["k"].shape[3]), *asked[1:])


# %% [markdown]
# ## Checks
#
# The inputs must be chosen with care. The direction $\kappa$ must have length one, or the state grows until it
# overflows. And decays must be slow, so that a token still matters hundreds of steps later, and small errors have time
# to build up. Across a head's features, ours range from those of a real model down to a thousand times slower.


# %% tags=["checks"] module="recurrences.dplr.recurrent"
def rwkv7_inputs(
    shape: tuple[int, ...], dtype: torch.dtype = FP32, lengths: list[int] | None = None, slowest: float = 1e-3
) -> dict[str, Any]:
    """The arguments of `fused_mul_recurrent_rwkv7`, for a shape of B, T, H, K, V."""
    B, T, H, K, V = shape
    r, w, k, kk, alpha = (lab.randn(B, T, H, K, dtype=dtype) for _ in range(5))
    v, cu_seqlens = lab.sequences((B, T, H, V), dtype, lengths)
    w = -0.6065 * w.sigmoid() * slowest ** torch.linspace(0, 1, K, dtype=dtype, device=lab.DEVICE)
    S = lab.randn(count_sequences(v, cu_seqlens), H, K, V, dtype=accumulator_dtype(dtype))
    tensors = {"r": r, "w": w, "k": k, "v": v, "kk": l2norm_ref(kk), "a": alpha.uniform_()}
    return tensors | {"initial_state": S, "output_final_state": True, "cu_seqlens": cu_seqlens}


def rwkv7_forward(r: Tensor, w: Tensor, k: Tensor, v: Tensor, kk: Tensor, a: Tensor, **options: Any) -> Any:
    """`fused_mul_recurrent_rwkv7`, so far without a backward pass."""
    keys = {"r": r, "k": k, "kk": kk, "a": a, "w": w}
    initial, cu_seqlens = options.get("initial_state"), options.get("cu_seqlens")
    asked = Recurrent(1.0, True, options.get("reverse", False), options.get("output_final_state", False))
    checked = checked_recurrent(keys, v, initial, cu_seqlens, asked)
    states = own_states(k, v, initial, cu_seqlens, checked.keep_final, v_first=False)
    o, final = run_recurrent(tuple(keys.values()), v, states, cu_seqlens, checked, options.get("tuning")), states.final
    return o, final if checked.keep_final else None


@lab.check(
    lab.case(shape=(2, 40, 2, 20, 7)),
    lab.case(shape=(3, 1, 2, 64, 64), dtype=BF16),
    lab.case(shape=(1, 9, 1, 256, 20), dtype=FP16, reverse=True),
    lab.case(shape=(1, 40, 2, 8, 12), lengths=[0, 16, 24, 0], reverse=True),
    lab.case(shape=(1, 3, 2, 8, 12), lengths=[0, 2, 1], initial_state=None),
    lab.full_size(shape=(8, 4096, 64, 64, 64), dtype=BF16),
    lab.full_size(shape=(256, 1, 64, 64, 64), dtype=BF16),
    *(
        lab.full_size(shape=(9, T, 3, K, V))
        for T in (1, 300)
        for K, V in [(16, 16), (128, 128), (256, 256), (100, 201)]
    ),
)
def recurrent_matches_reference(
    shape: tuple[int, ...], dtype: torch.dtype = FP32, lengths: list[int] | None = None, **changes: Any
) -> None:
    inputs = rwkv7_inputs(shape, dtype, lengths) | changes
    assert_outputs_match(rwkv7_forward, fused_mul_recurrent_rwkv7_ref, inputs, rounds_operands=False)


# %%
lab.run(recurrent_matches_reference)

# %% [markdown]
# Why insist on slow decays? Here is a "recurrence" that has no memory at all: it treats each token as a sequence of its
# own. With $w = -9$ and a small rate, the state has all but vanished after one step, and it passes in `bfloat16`. With
# our inputs it does not.


# %%
def without_memory(r, k, v, **others):
    return (r.double() * k).sum(-1, keepdim=True).mul(v).to(v.dtype)


inputs = rwkv7_inputs((1, 50, 2, 64, 64), BF16) | {"initial_state": None}
easy = inputs | {"w": torch.full_like(inputs["w"], -9), "a": inputs["a"] / 10_000}
lab.assert_close(without_memory(**easy), fused_mul_recurrent_rwkv7_ref(**easy)[0])
with lab.rejected():
    lab.assert_close(without_memory(**inputs), fused_mul_recurrent_rwkv7_ref(**inputs)[0])

# %% [markdown]
# ## Performance
#
# We time both cases, with decays like a real model's. The alternatives are the steps on the way to our kernel: four
# warps with no pipelining, then one warp, then one warp with pipelining. That last one lacks only the narrower tiles.


# %% tags=["checks"] module="recurrences.dplr.recurrent"
SIMPLER = {
    "four warps": Tuning(elements=4096, warps=4, stages=1),
    "one warp": Tuning(elements=2048, warps=1, stages=1),
    "pipelined": Tuning(elements=2048, warps=1, stages=4),
}


def recurrent_workload(inputs: dict[str, Any], states: int) -> lab.Workload:
    return lab.Workload(
        rwkv7_forward,
        fused_mul_recurrent_rwkv7_ref,
        inputs,
        least_bytes=7 * inputs["v"].nbytes + states,
        peers=lab.installed_peer("fla.ops.rwkv7.fused_recurrent", "fused_mul_recurrent_rwkv7"),
        alternatives={name: functools.partial(rwkv7_forward, tuning=each) for name, each in SIMPLER.items()},
    )


@lab.benchmark(
    "One decoding step, B × 1 × 64 × 64", sizes=[4, 16, 64, 256, 1024, 2560], target=lab.NearFloor(1.05), decodes=True
)
def decoding_speed(B: int = 256) -> lab.Workload:
    inputs = rwkv7_inputs((B, 1, 64, 64, 64), BF16, slowest=1)
    return recurrent_workload(inputs, 2 * inputs["initial_state"].nbytes)


@lab.benchmark(
    "The recurrence, forward, B × 4096 × 64 × 64",
    sizes=[1, 2, 4, 8, 16, 32],
    target=lab.FasterThan(2, "fla"),
    variants={"packed sequences": {"packed": True}, "an odd length": {"T": 4099}, "ten times the length": {"T": 40960}},
)
def walk_speed(B: int = 8, T: int = 4096, packed: bool = False) -> lab.Workload:
    shape, lengths = ((1, B * T, 64, 64, 64), lab.mixed_lengths(B * T)) if packed else ((B, T, 64, 64, 64), None)
    inputs = rwkv7_inputs(shape, BF16, lengths, slowest=1) | {"initial_state": None, "output_final_state": False}
    return recurrent_workload(inputs, 0)


# %%
lab.show(decoding_speed)
lab.show(walk_speed)

# %% [markdown]
# Decoding is a copy of the state, as we predicted, and once there are enough sequences both we and fla run at a copy's
# speed. Below that, the time is the host's.
#
# The second plot has a logarithmic scale, as everyone is far from the floor. At the table's size, four warps with no
# pipelining take half as long again as fla's kernel. One warp alone gains little, but it is what lets the compiler
# pipeline the loads, and the two together nearly halve the time. That leaves us 1.3 times as fast as fla, which misses
# the target. The narrower tiles help on the left, where there are few heads, and there the lead is two or three times.
#
# The result still takes about three times our estimate for the arithmetic, and six times the floor. Only about half of
# the loop's instructions touch the state, and the rest fetch and convert the vectors. Packed sequences of mixed lengths
# are slower still: the longest here has about twice 4,096 tokens, and nothing can shorten a chain of steps. To do much
# better we need [chunks](03_dplr_weights.py) again.
#
# ## Takeaways
#
# - The DPLR rule reads an old value, fades the state, and adds two outer products. RWKV-7 is one choice of $a$ and $b$,
#   and the earlier rules are others.
# - In a long chain of small steps, remove the waits: keep the sums within a warp, and pipeline every load.
# - Test a memory with inputs that it has to remember.
#
# ## Exercises
#
# **1.** Write one step of decoding in RWKV-LM's conventions, from [our table](#RWKV-7-is-one-case), with no transposed
# copy of the state. The states are `[N, V, K]`. $v$ and $o$ are `[N, V]`, and the other five inputs are `[N, K]`. The
# grid is `(N, cdiv(V, BV))`. `BK` is more than $K$, and `BV` does not divide $V$.


# %%
# The checker of exercise 1. Run it before the cell below.
@lab.exercise(hint="The keys' features now run along a row, so a read sums over axis 1. And this w is not our w.")
def step_in_their_conventions(kernel):
    (r, k, a, b, w), v, S = lab.randn(5, 3, 6), lab.randn(3, 10), lab.randn(3, 10, 6)
    o, after = lab.unwritten(3, 10), lab.unwritten(3, 10, 6)
    kernel[(3, cdiv(10, 4))]((r, k, v, a, b, w), S, o, after, K=6, V=10, BK=8, BV=4)
    token = [each[:, None, None] for each in (r, k, v, a, b, -w.exp())]
    exact_o, exact_after = fused_recurrent_dplr_delta_rule_ref(*token, 1.0, S.mT[:, None], True)
    lab.assert_close(after, exact_after[:, 0].mT, name="after")
    lab.assert_close(o, exact_o[:, 0, 0], name="o")


# %% tags=["exercise"]
@jit
def my_step(inputs, S_ptr, o_ptr, after_ptr, K: tl.constexpr, V: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr):
    r_ptr, k_ptr, v_ptr, a_ptr, b_ptr, w_ptr = inputs
    # Find this program's sequence, and its BV rows of the state. Load those and the six vectors, with `other=0`.
    # Read u, update the state, and read o. Store o and the state.


step_in_their_conventions.attempt(my_step)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# Rows and columns change places, so $i$ is now a row and $j$ a column. The padding must load as zeros, since the reads
# sum over it.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 1, in code
@jit
def their_step(inputs, S_ptr, o_ptr, after_ptr, K: tl.constexpr, V: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr):
    r_ptr, k_ptr, v_ptr, a_ptr, b_ptr, w_ptr = inputs
    n, i, j = tl.program_id(0), tl.arange(0, BK)[None, :], tl.program_id(1) * BV + tl.arange(0, BV)[:, None]
    key, value, inside = n * K + i, n * V + j, (i < K) & (j < V)
    r, k = tl.load(r_ptr + key, mask=i < K, other=0), tl.load(k_ptr + key, mask=i < K, other=0)
    a, b = tl.load(a_ptr + key, mask=i < K, other=0), tl.load(b_ptr + key, mask=i < K, other=0)
    w, v = tl.load(w_ptr + key, mask=i < K, other=0), tl.load(v_ptr + value, mask=j < V, other=0)
    S = tl.load(S_ptr + value * K + i, mask=inside, other=0)
    S = tl.exp(-tl.exp(w)) * S + tl.sum(S * a, axis=1, keep_dims=True) * b + v * k
    tl.store(o_ptr + value, tl.sum(S * r, axis=1, keep_dims=True), mask=j < V)
    tl.store(after_ptr + value * K + i, S, mask=inside)


step_in_their_conventions.verify(their_step)

# %% [markdown]
# **2.** With no decay and one rate $\alpha$ for all features, a step multiplies the state by
# $I - \alpha\, \kappa\, \kappa^\top$. What does that do to a column, and what goes wrong if $\kappa$ has length 2?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# It leaves alone whatever is at right angles to $\kappa$, and multiplies the part along $\kappa$ by
# $1 - \alpha \lVert \kappa \rVert^2$. With length one that lies between 0 and 1. With length 2 and $\alpha = 1$ it is
# −3, so the state can triple at every step. This is why RWKV-7 normalises $\kappa$.
#
# </details>
#
# ## Sources
#
# - Bo Peng and others, [RWKV-7 "Goose" with Expressive Dynamic State Evolution](https://arxiv.org/abs/2503.14456),
#   generalise the delta rule with a decay and a rate for each feature. The conventions in our table are those of
#   RWKV-LM's [demonstration model](https://github.com/BlinkDL/RWKV-LM/blob/main/RWKV-v7/rwkv_v7_demo.py) and
#   [CUDA kernel](https://github.com/BlinkDL/RWKV-LM/blob/main/RWKV-v7/train_temp/cuda/wkv7_cuda_fp32.cu).
# - [fla](https://github.com/fla-org/flash-linear-attention/tree/main/fla/ops/generalized_delta_rule) calls this rule
#   DPLR, and we take its arguments. The name is older: [S4](https://github.com/state-spaces/s4), the code of
#   *Efficiently Modeling Long Sequences with Structured State Spaces* by Albert Gu, Karan Goel and Christopher Ré, has
#   such a matrix, which is the same for every token.
