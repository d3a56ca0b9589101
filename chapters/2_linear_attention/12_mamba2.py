# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Mamba-2 is linear attention
#
# **Needs:** [Linear attention, by chunks](02_chunked_form.py); [States for any input](03_states.py).
#
# Nemotron-H, Granite, Bamba, Falcon-H1 and Zamba2 mix attention with layers of Mamba-2. It comes from another
# tradition, that of *state space models*, or SSMs, and has letters of its own. This chapter derives it that way, and
# finds that we have met it already. Its authors call this *state space duality*, or SSD.
#
# We use Mamba's letters throughout the chapter. So $B$, $C$, $D$, $G$, $N$ and $z$ take new meanings, except that a
# shape such as `[B, T]` still begins with the batch.

# %%
import math
from typing import Any

import torch
import triton.language as tl
from torch import Tensor, nn

from fla_book import lab
from fla_book.checks.common.inputs import FP32
from fla_book.checks.recurrences.linear.forward import factors
from fla_book.ops.common.varlen import count_sequences, each_sequence, with_zero_tail
from fla_book.ops.recurrences.linear.reference import chunk_simple_gla_ref
from fla_book.ops.recurrences.states import starting_state, turned
from fla_book.runtime import accumulator_dtype, jit

# %% [markdown]
# ## From a differential equation to a recurrence
#
# An SSM follows one signal $x$ through time. It keeps a state $h$ of $N$ numbers, which the signal feeds through a
# vector $B$, and which is read through a vector $C$. Left alone, the state fades at a rate $A < 0$. The signal also
# *skips* past the state, with a weight $D$:
#
# $$
# \dot h = A\, h + B\, x, \qquad y = C \cdot h + D\, x .
# $$
#
# Tokens are not continuous, so let token $t$ last for a time $\Delta_t$, its *step size*. In that time the state fades
# by $e^{\Delta_t A}$, and gains about $\Delta_t\, B\, x$. Mamba lets each token choose its own $\Delta$, $B$ and $C$,
# which it calls being *selective*:
#
# $$
# h_t = e^{\Delta_t A}\, h_{t-1} + \Delta_t\, B_t\, x_t, \qquad y_t = C_t \cdot h_t + D\, x_t .
# $$
#
# So one number sets both how much is forgotten and how much is written. With a step of zero, a token leaves no trace.
# With a long one, it replaces the past.
#
# ## The duality
#
# A layer has thousands of such signals. In the first Mamba, each has its own step size, and each number of its state
# has its own $A$. Mamba-2 gives that up. A *head* of $P$ signals shares one $\Delta_t$ and one number $A$. Put their
# states side by side, as the columns of a matrix $S$, and let $x_t$ be the vector of the $P$ signals:
#
# $$
# S_t = e^{\Delta_t A}\, S_{t-1} + \Delta_t\, B_t\, x_t^\top, \qquad y_t = S_t^\top C_t + D\, x_t .
# $$
#
# That is [our recurrent form](01_recurrent_form.py#The-recurrent-form), in other letters.
#
# | Mamba-2 | Linear attention |
# |---|---|
# | $C$ and $B$, of $N$ features | The query and the key, of $K$ features |
# | $\Delta\, x$, of $P$ features | The value, of $V$ features |
# | $\Delta\, A$ | The decay, $g$ |
# | The state, stored as $P \times N$ | $S^\top$ |
#
# So it has a parallel form too, in which all the outputs are one masked matrix times the inputs, as in attention. With
# $C_t$, $B_t$ and $x_t$ as rows, $y = (E \odot C B^\top)\, (\Delta \odot x) + D\, x$. As
# [before](02_chunked_form.py#Adding-a-decay), $E_{ts}$ is the factor by which the write of token $s$ has faded at token
# $t$, and is zero for $s > t$. Here are both forms of one head.

# %%
(B, C), x = lab.randn(2, 12, 5, dtype=torch.float64), lab.randn(12, 3, dtype=torch.float64)
step, A, D = lab.randn(12, 1, dtype=torch.float64).sigmoid(), -0.7, 1.3

S, recurrent = x.new_zeros(5, 3), []
for t in range(12):
    S = (step[t] * A).exp() * S + step[t] * B[t, :, None] * x[t]
    recurrent.append(C[t] @ S + D * x[t])
_, E, _, _ = factors(step * A)
lab.assert_close((E * (C @ B.T)) @ (step * x) + D * x, torch.stack(recurrent))

# %% [markdown]
# This is what Mamba-2 bought with its one $A$. A factor that differed for each number of the state could not leave the
# sum over $C_t \cdot B_s$, and there would be no matmul to give to the tensor cores.
#
# ## What a layer adds
#
# **Groups.** Many heads share one $B$ and one $C$, so there are only $G$ of each. Nemotron-H has 128 heads in 8 groups,
# and the original models have a single group. Each head still has its own values, decay and state.

# %% tags=["figure"]
lab.draw_boxes(
    "Six heads in two groups: the heads of a group share B and C, and each has its own x, step size and state",
    {
        "B and C, the keys and queries": [lab.Boxes([f"group {group}"], group, width=6) for group in range(2)],
        "x, Δ, A and the state": [lab.Boxes([f"head {h}"], h // 3, width=2) for h in range(6)],
    },
)

# %% [markdown]
# **A positive step.** A linear map gives a number `dt` for each token and head. A bias is added, and the *softplus*,
# $\log(1 + e^x)$, makes it positive. It may then be clamped between the two numbers of `dt_limit`.
#
# **A gate.** If a tensor $z$ is given, the output is multiplied by $\operatorname{silu}(z) = z\, \sigma(z)$, where
# $\sigma$ is the sigmoid. Most models instead gate in
# [the norm that follows](../5_layers_and_losses/16_norm_and_gate.py).
#
# **Documents.** `seq_idx` gives each token the number of its document, and the state is emptied wherever that number
# changes. This is just a decay of $-\infty$. A row still has one final state, which is that of its last document. It
# also has one initial state, which counts as part of document 0. So a row that begins with another number drops it.
# With `cu_seqlens`, as elsewhere in the book, each sequence has both states of its own, so there we ignore a change at
# a sequence's first token.


# %% tags=["ops"] module="recurrences.linear.ssd.reference"
def find_restarts(seq_idx: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """`[B, T]` integers, which are zero except at the tokens that empty the state. The host does not wait."""
    changes = nn.functional.pad(seq_idx, (1, 0)).diff(dim=1)
    if cu_seqlens is None:
        return changes
    T = seq_idx.shape[1]
    return nn.functional.pad(changes, (0, 1)).index_fill(1, cu_seqlens.long().clamp(0, T), 0)[:, :T]


# %% [markdown]
# ## Reference
#
# The loop is the SSM as we derived it, with Mamba's layout of the state, and `fade` for $e^{\Delta A}$. It owes nothing
# to the duality.


# %% tags=["ops"] module="recurrences.linear.ssd.reference"
def ssm_steps(x: Tensor, step: Tensor, fade: Tensor, B: Tensor, C: Tensor, S: Tensor) -> tuple[Tensor, Tensor]:
    outputs = []
    for x_t, step_t, fade_t, B_t, C_t in zip(*(each.unbind(1) for each in (x, step, fade, B, C)), strict=True):
        S = fade_t[..., None, None] * S + (step_t[..., None] * x_t)[..., None] * B_t[..., None, :]
        outputs.append((S * C_t[..., None, :]).sum(-1))
    return torch.stack(outputs, dim=1) if outputs else x, S


def step_sizes(dt: Tensor, dt_bias: Tensor | None, dt_softplus: bool) -> Tensor:
    logits = dt if dt_bias is None else dt + dt_bias.to(dt.dtype)
    return -nn.functional.logsigmoid(-logits) if dt_softplus else logits  # torch's softplus is inexact above 20


def for_each_head(shared: Tensor, H: int) -> Tensor:
    """From `[..., G, N]` to `[..., H, N]`."""
    return shared.repeat_interleave(H // max(shared.shape[-2], 1), dim=-2)


# %% [markdown]
# The public reference has the name and the arguments of the function in Mamba's library, `mamba_ssm`. That library lets
# its caller choose a `chunk_size`, which changes no result. An $A$ of $-\infty$ would give the step size a gradient of
# $0 \cdot \infty$, so `fades` makes it finite, or zero if the step is zero. A step that lies exactly on a limit keeps
# its gradient, as in that library. Some versions of `torch.clamp` would drop it.


# %% tags=["ops"] module="recurrences.linear.ssd.reference"
def fades(step: Tensor, A: Tensor) -> Tensor:
    rate = torch.where((step == 0) & (A == -math.inf), 0, A.clamp(min=torch.finfo(A.dtype).min))
    return (step * rate).exp()


# %% tags=["api"] module="recurrences.linear.ssd.reference"
def mamba_chunk_scan_combined_ref(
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
) -> Any:
    """`mamba_chunk_scan_combined` in plain PyTorch, one token at a time."""
    S = starting_state(B, x, turned(initial_states, True), cu_seqlens).mT
    values, logits, B, C = (with_zero_tail(each, cu_seqlens).to(S.dtype) for each in (x, dt, B, C))
    free = step_sizes(logits, dt_bias, dt_softplus)
    clamped = free.clamp(*dt_limit)
    step = torch.where(free == clamped, free, clamped)
    fade = fades(step, A.to(S.dtype))
    if seq_idx is not None:
        fade = fade * (find_restarts(seq_idx, cu_seqlens) == 0)[..., None]
    keys = [for_each_head(each, x.shape[2]) for each in (B, C)]
    y, S = each_sequence(ssm_steps, [values, step, fade, *keys], S, cu_seqlens)
    if D is not None:
        y = y + (D if D.ndim == 2 else D[:, None]) * values
    if z is not None:
        y = y * nn.functional.silu(with_zero_tail(z, cu_seqlens).to(S.dtype))
    return (y.to(x.dtype), S.contiguous()) if return_final_states else y.to(x.dtype)


# %% [markdown]
# ## Checks
#
# The inputs are a layer's. As in a model, $x$, $B$ and $C$ are slices of one projection. The steps are short, so that a
# token still matters several chunks later.


# %% fold="The inputs" tags=["checks"] module="recurrences.linear.ssd.reference"
def mamba_inputs(
    shape: tuple[int, ...], dtype: torch.dtype = FP32, lengths: list[int] | None = None, has: str = "D initial_states"
) -> dict[str, Any]:
    """For a shape of B, T, H, P, G, N. It `has` those optional arguments, and the skip of `DP` is `[H, P]`."""
    (rows, T, H, P, G, N), wide = shape, accumulator_dtype(dtype)
    projection, cu_seqlens = lab.sequences((rows, T, H * P + 2 * G * N), dtype, lengths)
    projection[..., H * P :] *= N**-0.25
    x, B, C = projection.split([H * P, G * N, G * N], dim=2)
    inputs: dict[str, Any] = {"x": x.unflatten(2, (H, P)), "dt": lab.randn(rows, T, H, dtype=dtype)}
    inputs |= {"A": -torch.logspace(-0.5, -1.5, H, dtype=wide, device=lab.DEVICE), "chunk_size": 256}
    inputs |= {"B": B.unflatten(2, (G, N)), "C": C.unflatten(2, (G, N)), "dt_bias": lab.randn(H, dtype=wide) / 4 - 2}
    optional = {
        "D": lambda: {"D": lab.randn(H, dtype=wide)},
        "DP": lambda: {"D": lab.randn(H, P, dtype=wide)},
        "z": lambda: {"z": lab.randn(rows, T, H + 2, P, dtype=dtype)[:, :, :H]},
        "initial_states": lambda: {"initial_states": lab.randn(count_sequences(x, cu_seqlens), H, P, N, dtype=wide)},
        "seq_idx": lambda: {"seq_idx": (torch.arange(rows * T, device=lab.DEVICE).view(rows, T) * 7 // (3 * T)).int()},
    }
    for name in has.split():
        inputs |= optional[name]()
    return inputs | {"cu_seqlens": cu_seqlens, "dt_softplus": True, "return_final_states": True}


# %% [markdown]
# Now the duality for a whole layer: our table turns Mamba-2's arguments into those of linear attention, which gives the
# same outputs, states and gradients.


# %% tags=["checks"] module="recurrences.linear.ssd.reference"
def as_linear_attention(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, **others: Any) -> Any:
    step = nn.functional.softplus(dt + others["dt_bias"])
    states: Any = {"initial_state": others["initial_states"], "output_final_state": True, "state_v_first": True}
    o, S = chunk_simple_gla_ref(C, B, step[..., None] * x, step * A, scale=1, cu_seqlens=others["cu_seqlens"], **states)
    return o + D[:, None] * x, S


@lab.check(lab.case(lengths=None), lab.case(lengths=[4, 0, 5]))
def mamba2_is_linear_attention(lengths: list[int] | None) -> None:
    inputs = mamba_inputs((1, 9, 6, 3, 2, 5), torch.float64, lengths)
    lab.assert_matches_reference(as_linear_attention, mamba_chunk_scan_combined_ref, **inputs)


# %% [markdown]
# Documents that `seq_idx` marks must come out as they do alone. Only document 0 gets the row's initial state.


# %% tags=["checks"] module="recurrences.linear.ssd.reference"
@lab.check(lab.case(numbers=[0, 1, 0]), lab.case(numbers=[3, 4, 7]))
def seq_idx_empties_the_state(numbers: list[int]) -> None:
    packed = mamba_inputs((1, 9, 2, 3, 1, 5), lengths=[4, 2, 3])
    seq_idx = torch.tensor([numbers], device=lab.DEVICE)[:, [0, 0, 0, 0, 1, 1, 2, 2, 2]]
    first_state = packed["initial_states"][:1].clone()
    one_row: dict[str, Any] = packed | {"cu_seqlens": None, "seq_idx": seq_idx, "initial_states": first_state}
    y, states = mamba_chunk_scan_combined_ref(**packed)
    lab.assert_close(mamba_chunk_scan_combined_ref(**packed, seq_idx=seq_idx)[0], y)

    packed["initial_states"][1 if numbers[0] == 0 else 0 :] = 0
    y, states = mamba_chunk_scan_combined_ref(**packed)
    for actual, expected in zip(mamba_chunk_scan_combined_ref(**one_row), (y, states[-1:]), strict=True):
        lab.assert_close(actual, expected)


# %%
lab.run(mamba2_is_linear_attention, seq_idx_empties_the_state)

# %% [markdown]
# It is easy to put the step size in the decay, and forget that it scales the write as well.

# %%
with lab.rejected():
    lab.assert_close((E * (C @ B.T)) @ x + D * x, torch.stack(recurrent))

# %% [markdown]
# ## The cost
#
# We could stop here, and call [linear attention's kernel](04_linear_attention.py) on a copy of $B$ and $C$ for each
# head. But count the bytes for Nemotron-H, with 32,768 tokens, heads of 64 and states of 128. One pass is the size of
# $x$. The floor is to read $x$, $B$, $C$ and `dt`, and to write $y$. Together $B$ and $C$ are a quarter of a pass, but
# their copies are four passes, which are written and then read. Making $\Delta\, x$ takes two more, and the skip three.

# %%
one_pass = 32768 * 128 * 64 * 2 / lab.recorded("squared_relu_speed").machine.bytes_per_second * 1e3
shared, copies = 2 * 8 * 128 / (128 * 64), 2 * 128 / 64
passes = {"copies of B and C": shared + copies, "Δx": 2, "the kernel": copies + 2, "the skip": 3}
print(f"The floor: {(2 + shared + 1 / 64) * one_pass:.2f} ms")
print(f"Through plain linear attention: {sum(passes.values()) * one_pass:.2f} ms, for", ", ".join(passes))

# %% [markdown]
# So [the next chapter](13_mamba2_chain.py) teaches linear attention to share its keys, and to take the step size, the
# skip and the gate on the way.
#
# ## Takeaways
#
# - An SSM whose state fades by one factor for each head is linear attention, with $C$, $B$ and $\Delta\, x$ as the
#   query, key and value.
# - The step size sets both the decay and the strength of the write.
# - A boundary between documents is a decay of $-\infty$.
#
# ## Exercises
#
# **1.** We said that the state gains *about* $\Delta\, B\, x$. What does it gain exactly, if $x$ is constant during the
# step?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# What enters at a time $u$ before the step's end has faded by $e^{u A}$. Integrating gives
# $(e^{\Delta A} - 1) / A \cdot B\, x$, which for a short step is $\Delta\, B\, x$. Either is a number for each token
# and head, so the duality holds for both.
#
# </details>
#
# **2.** Write the parallel form for one group. A single program takes 16 tokens, with no state. `B` and `C` are
# `[16, N]`, `x` and `y` are `[16, H, P]`, `step` is `[16, H]`, and `A` and `D` are `[H]`. Make $C B^\top$ only once.


# %%
# The checker of exercise 2. Run it before the cell below.
@lab.exercise(hint="Loop over the heads. Each has its own E, and the step size belongs to the token that writes.")
def one_group(kernel):
    H, P, N = 3, 32, 64
    x, (B, C), (A, D) = lab.randn(1, 16, H, P), lab.randn(2, 1, 16, 1, N), -lab.randn(2, H).sigmoid()
    step, y = lab.randn(1, 16, H).sigmoid(), lab.unwritten(1, 16, H, P)
    kernel[(1,)](x, step, A, B, C, D, y, H, P, N)
    lab.assert_close(y, mamba_chunk_scan_combined_ref(x, step, A, B, C, 16, D), name="y")


# %% tags=["exercise"]
@jit
def my_group_kernel(x_ptr, step_ptr, A_ptr, B_ptr, C_ptr, D_ptr, y_ptr, H, P: tl.constexpr, N: tl.constexpr):
    # 1. Load B and C, and multiply them.
    # 2. For each head, load x and the step sizes, make E, and store y.
    pass


one_group.attempt(my_group_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# A head's $E$ and step sizes enter after the matmul, so all the heads can share it. Here `G` is the running sum of the
# decays again, and $E_{ts} = e^{G_t - G_s}$.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 2, in code
@jit
def group_kernel(x_ptr, step_ptr, A_ptr, B_ptr, C_ptr, D_ptr, y_ptr, H, P: tl.constexpr, N: tl.constexpr):
    t, i, j = tl.arange(0, 16), tl.arange(0, N), tl.arange(0, P)
    B, C = tl.load(B_ptr + t[:, None] * N + i), tl.load(C_ptr + t[:, None] * N + i)
    CB = tl.dot(C, B.T, input_precision="ieee")
    for h in range(H):
        at = (t[:, None] * H + h) * P + j
        x, step = tl.load(x_ptr + at), tl.load(step_ptr + t * H + h)
        G = tl.cumsum(step * tl.load(A_ptr + h), axis=0)
        W = tl.where(t[:, None] >= t[None, :], tl.exp(G[:, None] - G[None, :]), 0) * CB * step[None, :]
        tl.store(y_ptr + at, tl.dot(W, x, input_precision="ieee") + tl.load(D_ptr + h) * x)


one_group.verify(group_kernel)

# %% [markdown]
# ## Sources
#
# - Mamba-2 and the duality are from [Transformers are SSMs](https://arxiv.org/abs/2405.21060), by Tri Dao and Albert
#   Gu.
# - The reference's name and arguments, and the meaning of `seq_idx`, are those of
#   `mamba_ssm/ops/triton/ssd_combined.py` in [their library](https://github.com/state-spaces/mamba).
