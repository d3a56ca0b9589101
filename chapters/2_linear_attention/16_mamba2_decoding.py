# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Decoding with Mamba
#
# **Needs:** [Mamba-2, as models call it](15_mamba2_operators.py).
#
# When a model generates, or *decodes*, each call brings one token for each sequence. Mamba's library has a function for
# that, `selective_state_update`. Where our others return a new state, it changes its state *in place*. This chapter
# writes it, and keeps autograd and `torch.compile` working all the same.

# %%
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor, nn

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP32
from fla_book.checks.recurrences.linear.ssd.reference import mamba_inputs
from fla_book.ops.common.arguments import require_heads
from fla_book.ops.common.memory import load, slot_and_channels, store_if_wanted
from fla_book.ops.common.pools import open_pool, pool_row, require_pool
from fla_book.ops.recurrences.decay import softplus
from fla_book.ops.recurrences.linear.ssd.factors import rate_at
from fla_book.ops.recurrences.linear.ssd.operators import require_groups_of
from fla_book.ops.recurrences.linear.ssd.reference import (
    fades,
    for_each_head,
    mamba_chunk_scan_combined_ref,
    step_sizes,
)
from fla_book.runtime import (
    Call,
    accumulator,
    accumulator_dtype,
    allocate,
    cdiv,
    is_eager,
    is_traced,
    jit,
    next_power_of_2,
    operator,
    pool_operator,
    recorded_launches,
    require_flag,
    require_shape,
    require_tensor,
    unless_empty,
    wants_gradient,
)

# %% [markdown]
# ## The problem
#
# We use [Mamba's letters](12_mamba2.py#The-duality) again, and its layout, in which a state is $P \times N$. With no
# chunks, we have no need of Mamba-2's one $A$ for each head. So the function takes the first Mamba's general form, in
# which each signal $p$ has its own step size, and each number of the state its own rate:
#
# $$
# \begin{aligned}
# S'_{pn} &= e^{\Delta_p A_{pn}}\, S_{pn} + \Delta_p\, x_p\, B_n, \\
# y_p &= \Big(\sum_n S'_{pn}\, C_n + D_p\, x_p\Big) \operatorname{silu}(z_p) .
# \end{aligned}
# $$
#
# A layer of Mamba-2 has only one $\Delta$ and one $A$ for each head. It gives them these shapes with `expand`, which
# repeats them with a stride of zero, and uses no memory.

# %% tags=["figure"]
lab.draw_boxes(
    "An expanded tensor shows each head's one number in every place, and holds it only once",
    {
        "A, as the function sees it": [lab.Boxes([f"A{'₀₁₂'[h]}"] * 4, h) for h in range(3)],
        "In memory": [lab.Boxes([f"A{'₀₁₂'[h]}"], h) for h in range(3)],
    },
)

# %% [markdown]
# ## Reference
#
# `Token` holds the tensors of one call. In their shapes, `B` is the batch. The first Mamba has no heads, so all the
# tensors may come without that axis. We then give them one head. The reference follows the two formulas, and copies the
# new state over the old.


# %% tags=["ops"] module="recurrences.linear.ssd.decoding"
class Token(NamedTuple):
    state: Any  # [B, H, P, N]
    x: Any  # [B, H, P], like dt and z
    dt: Any
    A: Any  # [H, P, N]
    B: Any  # [B, G, N], like C
    C: Any
    D: Any  # [H, P], like dt_bias
    z: Any
    dt_bias: Any


def with_heads(token: Token) -> Token:
    if token.state.ndim == 4:
        return token
    axes = Token(state=1, x=1, dt=1, A=0, B=1, C=1, D=0, z=1, dt_bias=0)
    return Token._make([None if each is None else each.unsqueeze(axis) for each, axis in zip(token, axes, strict=True)])


# %% tags=["api"] module="recurrences.linear.ssd.decoding"
def selective_state_update_ref(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
) -> Tensor:
    """`selective_state_update` in plain PyTorch."""
    wide = accumulator_dtype(state.dtype, x.dtype)
    given = with_heads(Token(state, x, dt, A, B, C, D, z, dt_bias))
    now = Token._make([None if each is None else each.to(wide, copy=True) for each in given])
    step, H = step_sizes(now.dt, now.dt_bias, dt_softplus), now.x.shape[1]
    fade = fades(step[..., None], now.A)
    S = fade * now.state + (step * now.x)[..., None] * for_each_head(now.B, H)[:, :, None]
    y = (S * for_each_head(now.C, H)[:, :, None]).sum(-1)
    y = y if D is None else y + now.D * now.x
    y = y if z is None else y * nn.functional.silu(now.z)
    state.copy_(S.view(state.shape))
    return y.view(x.shape).to(x.dtype)


# %% [markdown]
# ## The cost
#
# A step reads each state and writes it back, and all else is $N$ times smaller. For 256 sequences of Nemotron-H:

# %%
state_bytes = 256 * 128 * 64 * 128 * 4
print(f"The floor: {2 * state_bytes / lab.recorded('squared_relu_speed').machine.bytes_per_second * 1e3:.2f} ms")

# %% [markdown]
# With one sequence that is 3 µs, and a launch takes the host several times as long. So a step should be one launch,
# with no copy of any input. The kernel therefore takes every tensor's strides.
#
# ## The kernel
#
# The rows of a state never meet, so a program takes `BP` of them. `load_token` loads all that it needs, as tiles whose
# shapes broadcast. If the rates of a row are one number, they are `TIED`, and we load a column. That leaves one
# exponential for each row, where there would be $N$. Every row loads $B$ and $C$ for itself, from the GPU's cache.
# Loaded only once, they would be spread over the threads in another way than the state, and the compiled kernel would
# be much longer.


# %% tags=["ops"] module="recurrences.linear.ssd.decoding"
@jit
def load_strided(ptr: tl.tensor, strides: tl.tuple, indices: tl.tuple, inside: tl.tensor, ACC: tl.constexpr) -> Any:
    """Zeros, for a tensor that is absent."""
    if ptr is None:
        values = tl.zeros(inside.shape, ACC)
    else:
        at = tl.zeros(inside.shape, tl.int64)
        for axis in tl.static_range(len(indices)):
            at += indices[axis] * strides[axis]
        values = load(ptr, at, inside, ACC)
    return values


@jit
def load_token(
    token: tl.tuple,
    strides: tl.tuple,
    head: tl.tensor,
    state_at: tl.tensor,
    p: tl.tensor,
    n: tl.tensor,
    H: tl.constexpr,
    GROUP: tl.constexpr,
    P: tl.constexpr,
    N: tl.constexpr,
    TIED: tl.constexpr,
    ACC: tl.constexpr,
) -> Token:
    """`p` is a column, and `n` a row. The head's state is contiguous, and begins at `state_at`, or −1 for none."""
    b, h, is_row, inside = head // H, head % H, p < P, (p < P) & (n < N)
    if TIED:
        A = load_strided(token.A, strides.A, (h, p), is_row, ACC)
    else:
        A = load_strided(token.A, strides.A, (h, p, n), inside, ACC)
    return Token(
        load(token.state, state_at + p * N + n, inside & (state_at >= 0), ACC),
        load_strided(token.x, strides.x, (b, h, p), is_row, ACC),
        load_strided(token.dt, strides.dt, (b, h, p), is_row, ACC),
        A,
        load_strided(token.B, strides.B, (b, h // GROUP, n), inside, ACC),
        load_strided(token.C, strides.C, (b, h // GROUP, n), inside, ACC),
        load_strided(token.D, strides.D, (h, p), is_row, ACC),
        load_strided(token.z, strides.z, (b, h, p), is_row, ACC),
        load_strided(token.dt_bias, strides.dt_bias, (h, p), is_row, ACC),
    )


# %% [markdown]
# `take_step` is the two formulas, short of the gate. The kernel stores the new state wherever it is told to, which may
# be where the old one was. A small tile may be held by several threads at once, so all of them must have read it before
# any writes. That is what the barrier is for. The states may also be scattered rows of
# [a server's pool](10_gla_operators.py#Where-the-states-are).


# %% tags=["ops"] module="recurrences.linear.ssd.decoding"
@jit
def take_step(now: Token, is_column: tl.tensor, SOFTPLUS: tl.constexpr) -> Any:
    step = softplus(now.dt + now.dt_bias) if SOFTPLUS else now.dt + now.dt_bias
    fade = tl.exp(step * rate_at(step, now.A))
    S = tl.where(is_column, fade * now.state + step * now.x * now.B, 0)
    return step, fade, S, tl.sum(S * now.C, axis=1, keep_dims=True) + now.D * now.x


@jit
def ssm_step_kernel(
    token: tl.tuple,
    strides: tl.tuple,
    y_ptr: tl.tensor,
    next_ptr: tl.tensor,
    pool: tl.tuple,
    H: tl.constexpr,
    GROUP: tl.constexpr,
    P: tl.constexpr,
    N: tl.constexpr,
    BP: tl.constexpr,
    BN: tl.constexpr,
    TIED: tl.constexpr,
    SOFTPLUS: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    head, rows = slot_and_channels(P, BP)
    p, n = rows[:, None], tl.arange(0, BN)[None, :].to(tl.int64)
    state_at = head * P * N
    if pool is not None:
        row = pool_row(pool, head // H)
        state_at = tl.where(row < 0, -1, row * pool.stride + head % H * P * N)
    now = load_token(token, strides, head, state_at, p, n, H, GROUP, P, N, TIED, ACC)
    _, _, S, o = take_step(now, n < N, SOFTPLUS)
    tl.debug_barrier()
    tl.store(next_ptr + state_at + p * N + n, S, mask=(p < P) & (n < N) & (state_at >= 0))
    y = o if token.z is None else o * now.z * tl.sigmoid(now.z)
    tl.store(y_ptr + head * P + p, tl.where(state_at >= 0, y, 0), mask=p < P)


def step_rows(state: Tensor) -> int:
    """How many of a state's rows a program takes."""
    return min(next_power_of_2(state.shape[2]), 4096 // next_power_of_2(state.shape[3]))


def launch_step(kernel: Any, token: Token, others: tuple[Any, ...], dt_softplus: bool) -> None:
    sequences, (_, H, P, N), BP = token.x.shape[0], token.state.shape, step_rows(token.state)
    strides = Token._make([None if each is None else each.stride() for each in token])._replace(state=None)
    sizes = H, max(H // max(token.B.shape[1], 1), 1), P, N, BP, next_power_of_2(N)
    choices = N > 0 and token.A.stride(2) == 0, dt_softplus, accumulator(token.state.dtype, token.x.dtype)
    kernel[(sequences * H * cdiv(P, BP),)](token, strides, *others, *sizes, *choices)


# %% [markdown]
# ## Gradients
#
# Nobody trains this way, but a model may decode while autograd is on, and a gradient must never be dropped in silence.
# The step is all products, so its backward is the product rule. Every product here is elementwise. Write $o$ for the
# output before the gate, and $a$ for the factor $e^{\Delta A}$. The new state gets a gradient from later steps, and
# $do_p\, C_n$ from $o$. Call their sum $dS'$, which is `dS` in the kernel. Then $dg = a\, S\, dS'$ is the gradient of
# $\Delta A$, and $du_p = \sum_n dS'_{pn} B_n$ that of $\Delta\, x$:
#
# $$
# \begin{aligned}
# dS &= a\, dS', & d\Delta_p &= \textstyle\sum_n A_{pn}\, dg_{pn} + x_p\, du_p, & dA &= \Delta\, dg, \\
# dx &= \Delta\, du + D\, do, & dB_n &= \textstyle\sum_p \Delta_p\, x_p\, dS'_{pn}, &
# dC_n &= \textstyle\sum_p do_p\, S'_{pn} .
# \end{aligned}
# $$
#
# Several programs use the same $A$, $B$, $C$, $D$ and bias. So each stores its own part of their gradients in `shares`,
# and the host adds those up.


# %% tags=["ops"] module="recurrences.linear.ssd.decoding"
@jit
def ssm_step_backward_kernel(
    token: tl.tuple,
    strides: tl.tuple,
    dy_ptr: tl.tensor,
    dnext_ptr: tl.tensor,
    shares: tl.tuple,
    H: tl.constexpr,
    GROUP: tl.constexpr,
    P: tl.constexpr,
    N: tl.constexpr,
    BP: tl.constexpr,
    BN: tl.constexpr,
    TIED: tl.constexpr,
    SOFTPLUS: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    head, rows = slot_and_channels(P, BP)
    p, n = rows[:, None], tl.arange(0, BN)[None, :].to(tl.int64)
    row, column, inside = head * P + p, tl.program_id(0).to(tl.int64) * N + n, (p < P) & (n < N)
    now = load_token(token, strides, head, head * P * N, p, n, H, GROUP, P, N, TIED, ACC)
    step, fade, S, o = take_step(now, n < N, SOFTPLUS)
    do = load(dy_ptr, row, p < P, ACC)
    if token.z is not None:
        sigma = tl.sigmoid(now.z)
        store_if_wanted(shares.z, row, do * o * sigma * (1 + now.z * (1 - sigma)), p < P)
        do *= now.z * sigma
    dS = load(dnext_ptr, row * N + n, inside, ACC) + do * now.C
    dg, du = fade * now.state * dS, tl.sum(dS * now.B, axis=1, keep_dims=True)
    dstep = tl.sum(tl.where(dg == 0, 0, rate_at(step, now.A) * dg), axis=1, keep_dims=True) + now.x * du
    dlogits = dstep * tl.sigmoid(now.dt + now.dt_bias) if SOFTPLUS else dstep
    store_if_wanted(shares.state, row * N + n, fade * dS, inside)
    store_if_wanted(shares.x, row, step * du + now.D * do, p < P)
    store_if_wanted(shares.dt, row, dlogits, p < P)
    store_if_wanted(shares.A, row * N + n, step * dg, inside)
    store_if_wanted(shares.B, column, tl.sum(step * now.x * dS, axis=0, keep_dims=True), n < N)
    store_if_wanted(shares.C, column, tl.sum(do * S, axis=0, keep_dims=True), n < N)
    store_if_wanted(shares.D, row, do * now.x, p < P)
    store_if_wanted(shares.dt_bias, row, dlogits, p < P)


# %% [markdown]
# ## Joining PyTorch
#
# An operator may not change its inputs. So ours returns a new state. Only a `pool_operator`, which has no gradient,
# may overwrite its pool.


# %% fold="The operator and its backward" tags=["ops"] module="recurrences.linear.ssd.decoding"
@operator
def ssm_step(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    dt_softplus: bool,
) -> tuple[Tensor, Tensor]:
    results = x.new_empty(x.shape), state.new_empty(state.shape)
    if not is_traced(x):
        launch_step(
            ssm_step_kernel, Token(state.contiguous(), x, dt, A, B, C, D, z, dt_bias), (*results, None), dt_softplus
        )
    return results


@operator
def ssm_step_backward(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    dy: Tensor,
    dnext: Tensor,
    wanted: list[bool],
    dt_softplus: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    token = Token(state.contiguous(), x, dt, A, B, C, D, z, dt_bias)
    gradients: Any = tuple(
        each.new_empty(each.shape) if wants else x.new_empty(0) for each, wants in zip(token, wanted, strict=True)
    )
    if is_traced(x):
        return gradients
    (sequences, H, P, N), G = state.shape, B.shape[1]
    by_program = sequences, G, H // max(G, 1) * cdiv(P, step_rows(state)), N
    shapes = Token(state.shape, x.shape, x.shape, state.shape, by_program, by_program, x.shape, x.shape, x.shape)
    summed_axes = Token(state=None, x=None, dt=None, A=0, B=2, C=2, D=0, z=None, dt_bias=0)
    wide = accumulator_dtype(state.dtype, x.dtype)
    shares = [
        gradient if axis is None else allocate(x, shape, wide if wants else None)
        for gradient, axis, shape, wants in zip(gradients, summed_axes, shapes, wanted, strict=True)
    ]
    others = dy.contiguous(), dnext.contiguous(), Token._make(unless_empty(*shares))
    launch_step(ssm_step_backward_kernel, token, others, dt_softplus)
    for gradient, share, axis, wants in zip(gradients, shares, summed_axes, wanted, strict=True):
        if wants and axis is not None:
            gradient.copy_(share.sum(axis))
    return gradients


@ssm_step.backward(saving=Token._fields, outputs=["y", "next_state"])
def ssm_step_gradients(call: Call, dy: Tensor | None, dnext: Tensor | None) -> dict[str, Tensor]:
    upstream = torch.zeros_like(call.x) if dy is None else dy, torch.zeros_like(call.state) if dnext is None else dnext
    arguments: Any = *call.values(*Token._fields), *upstream, call.wants(*Token._fields), call.dt_softplus
    return dict(zip(Token._fields, ssm_step_backward(*arguments), strict=True))


@pool_operator
def ssm_step_in_pool(inputs: list[Tensor | None], pool: Tensor, indices: Tensor, dt_softplus: bool) -> Tensor:
    token = with_heads(Token._make([pool, *inputs]))
    x: Any = inputs[0]
    y, rows = x.new_empty(x.shape), open_pool(pool, indices, "state_batch_indices")
    if not is_traced(y):
        launch_step(ssm_step_kernel, token, (y, pool, rows), dt_softplus)
    return y


def require_token(token: Token, indices: Tensor | None) -> None:
    state, x = token.state, token.x
    require_tensor("state", state, "B H P N", "B P N")
    require_heads("state", state, "... N")
    sequences = state.shape[0]
    if indices is not None:
        require_tensor("x", x, "B ...")
        sequences = x.shape[0]
        require_pool(state, indices, sequences, state.shape[1:], state, ("state", "state_batch_indices"))
    require_shape("x", x, (sequences, *state.shape[1:-1]), "to match state", state.device)
    shapes = {"dt": x.shape, "A": state.shape[1:], "D": x.shape[1:], "z": x.shape, "dt_bias": x.shape[1:]}
    for name, shape in shapes.items():
        if getattr(token, name) is not None or name in ("dt", "A"):
            require_shape(name, getattr(token, name), shape, "to match state", state.device)
    require_tensor("B", token.B, "B G N" if state.ndim == 4 else "B N", device=state.device)
    require_shape("B", token.B, (len(x), *token.B.shape[1:-1], state.shape[-1]), "to match state", state.device)
    require_shape("C", token.C, token.B.shape, "like B", state.device)
    if state.ndim == 4:
        require_groups_of(token.B, x)


# %% [markdown]
# With no pool, the public function has two ways. If no gradient is wanted, nothing is tracing the call, and the state
# is contiguous, it launches the kernel on the state itself. It then tells autograd that the tensor has changed, in case
# an earlier step saved it. Otherwise it calls the operator, and leaves the change to `copy_`, which autograd and
# `torch.compile` both understand.


# %% tags=["api"] module="recurrences.linear.ssd.decoding"
def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
) -> Tensor:
    """One token of Mamba or Mamba-2, in place: `S ← exp(Δ A) S + Δ x Bᵀ`, and then `y = (S C + D x) · silu(z)`.

    All but `state` are read with any strides and no copy, so they may be expanded. The dtypes may all differ.
    For a layer with no heads, leave the axes H and G out of every tensor.

    Args:
        state: `[B, H, P, N]`, with N at most 256. It is overwritten.
        x: `[B, H, P]`.
        dt: Shaped like `x`. The step size Δ is `dt + dt_bias`, through the softplus if asked. It is not clamped.
        A: `[H, P, N]`, from 0 to −inf.
        B: `[B, G, N]`. So is `C`. Each of the G groups serves `H / G` neighbouring heads.
        D: `[H, P]`. None stands for zeros.
        z: Shaped like `x`. None means no gate.
        dt_bias: `[H, P]`. None stands for zeros.
        dt_softplus: Apply the softplus.
        state_batch_indices: `[B]` integers. `state` is then a pool with any number of rows, of which these are the
            sequences'. A negative index marks padding. The call then has no gradient.

    Returns:
        The output, like `x`.
    """
    token = Token(state, x, dt, A, B, C, D, z, dt_bias)
    require_token(token, state_batch_indices)
    require_flag("dt_softplus", dt_softplus)
    if state_batch_indices is not None:
        return ssm_step_in_pool(list(token[1:]), state, state_batch_indices, dt_softplus)
    tensors = [each for each in token if each is not None]
    token, has_gradient = with_heads(token), any(map(wants_gradient, tensors))
    if not has_gradient and is_eager(*tensors) and state.is_contiguous():
        y = x.new_empty(x.shape)
        launch_step(ssm_step_kernel, token, (y, state, None), dt_softplus)
        torch.autograd.graph.increment_version(state)
        return y
    before = token.state.clone() if has_gradient else token.state  # the backward pass needs it as it was
    y, after = ssm_step(before, *token[1:], dt_softplus)
    state.copy_(after.view(state.shape))
    return y.view(x.shape)


# %% [markdown]
# ## Checks
#
# `lab.on_a_copy` makes a function that leaves its `state` alone, and returns the updated copy as one more result. Our
# usual comparison can then take it. That comparison wants gradients, and so goes through the operator. We also call the
# function with none, so that the kernel works in place.


# %% tags=["checks"] module="recurrences.linear.ssd.decoding"
def token_inputs(sequences: int, H: int, P: int, G: int, N: int, dtype: torch.dtype = FP32) -> dict[str, Any]:
    """As a layer of Mamba-2 passes them: slices of a projection, and expanded parameters."""
    layer = mamba_inputs((sequences, 1, H, P, G, N), dtype)
    token = {"state": layer["initial_states"], "x": layer["x"][:, 0], "dt": layer["dt"].mT.expand(-1, -1, P)}
    token |= {"A": layer["A"][:, None, None].expand(-1, P, N), "B": layer["B"][:, 0], "C": layer["C"][:, 0]}
    return token | {name: layer[name][:, None].expand(-1, P) for name in ("D", "dt_bias")} | {"dt_softplus": True}


def first_mamba_inputs(sequences: int, P: int, N: int, dtype: torch.dtype) -> dict[str, Any]:
    (x, dt, z), (B, C) = lab.randn(3, sequences, P, dtype=dtype), lab.randn(2, sequences, N, dtype=dtype)
    state, A = lab.randn(sequences, P, N, dtype=dtype), -lab.randn(P, N).exp()
    A[::3, 1] = -torch.inf
    dt[0, ::2] = -torch.inf  # steps of zero
    return {"state": state, "x": x, "dt": dt.sigmoid(), "A": A, "B": B, "C": C, "z": z}


@lab.check(
    lab.case(sizes=(2, 4, 40, 2, 100), dtype=FP32),
    lab.case(sizes=(1, 2, 3, 1, 5), dtype=FP32, dt_softplus=False),
    lab.case(sizes=(2, 20, 6), dtype=BF16),
    lab.full_size(sizes=(16, 128, 64, 8, 128), dtype=BF16),
    lab.full_size(sizes=(16, 1536, 16), dtype=BF16),
)
def state_update_matches_reference(sizes: tuple[int, ...], dtype: torch.dtype, **changes: Any) -> None:
    make: Any = token_inputs if len(sizes) == 5 else first_mamba_inputs
    inputs = make(*sizes, dtype) | changes
    ours, plain = (lab.on_a_copy(each, "state") for each in (selective_state_update, selective_state_update_ref))
    lab.assert_matches_reference(ours, plain, join_scalars=True, **inputs)
    for actual, expected in zip(ours(**inputs), plain(**inputs), strict=True):
        lab.assert_close(actual, expected)


# %% [markdown]
# Steps must also go on from where the chunks stopped. And each must be one launch, on the caller's own tensors.


# %% tags=["checks"] module="recurrences.linear.ssd.decoding"
@lab.check()
def a_step_is_one_token_of_the_scan() -> None:
    token = token_inputs(2, H=4, P=3, G=2, N=5)
    x, B, C, dt = token["x"][:, None], token["B"][:, None], token["C"][:, None], token["dt"][:, None, :, 0]
    options: Any = {
        "D": token["D"],
        "dt_bias": token["dt_bias"][:, 0],
        "dt_softplus": True,
        "return_final_states": True,
    }
    y, state = mamba_chunk_scan_combined_ref(
        x, dt, token["A"][:, 0, 0], B, C, 1, initial_states=token["state"], **options
    )
    with recorded_launches() as launches:
        lab.assert_close(selective_state_update(**token), y[:, 0])
    lab.assert_close(token["state"], state)
    ((read, _, _, written, *_),) = (each.args for each in launches)
    assert written is token["state"]
    assert all(each is token.get(name) for name, each in read._asdict().items())


@lab.example(selective_state_update, selective_state_update_ref, roundings=2, stepwise=True, updates="state")
def state_update_example(sample: lab.Sample) -> dict[str, Any]:
    P, N = sample.choose((sample.D, sample.D), (sample.D, sample.D // 2 + 1), (sample.D // 2, sample.D))
    H, G = sample.choose(([], []), ([sample.H], [sample.H]), ([2 * sample.H], [sample.H]))
    arguments = {"state": sample.per_sequence(*H, P, N), "x": sample.per_sequence(*H, P)}
    arguments["dt"] = sample.adjusted(sample.per_sequence(*H, P), torch.sigmoid)
    arguments["A"] = sample.adjusted(sample.parameter(*H, P, N), lambda x: -x.sigmoid())
    arguments |= {"B": sample.per_sequence(*G, N), "C": sample.per_sequence(*G, N)}
    optional = {"D": sample.parameter(*H, P), "z": sample.per_sequence(*H, P), "dt_bias": sample.parameter(*H, P)}
    chosen = {name: sample.choose(None, value) for name, value in optional.items()}
    return arguments | chosen | {"dt_softplus": sample.choose(False, True)}


# %%
lab.run(state_update_matches_reference, a_step_is_one_token_of_the_scan)

# %% [markdown]
# A function that forgot to store its state would give the right output, once. So we compare the state too.

# %%
forgetful = token_inputs(2, H=4, P=3, G=2, N=5)
with lab.rejected():
    lab.assert_close(forgetful["state"], lab.on_a_copy(selective_state_update_ref, "state")(**forgetful)[1])

# %% [markdown]
# ## Performance
#
# We time a step of Nemotron-H, with `float32` states, as the batch grows.


# %% tags=["checks"] module="recurrences.linear.ssd.decoding"
@lab.benchmark("One step of Mamba-2, B × 128 × 64, with states of 128", sizes=[1, 16, 256], decodes=True)
def mamba2_decoding_speed(B: int = 256) -> lab.Workload:
    inputs = token_inputs(B, 128, 64, 8, 128, BF16)
    peers = lab.installed_peer("mamba_ssm.ops.triton.selective_state_update", "selective_state_update")
    return lab.Workload(
        selective_state_update, selective_state_update_ref, inputs, 2 * inputs["state"].nbytes, peers=peers
    )


# %%
lab.show(mamba2_decoding_speed)

# %% [markdown]
# A large batch runs at the floor, since the kernel touches each state only to read it and to write it back. With one
# sequence the GPU is done long before the host has made the next call, so a server replays its steps from a CUDA graph.
#
# ## Takeaways
#
# - A step of decoding is bound by its state's traffic, or by the host. Either way, take the tensors as they lie.
# - To change an input, keep the operator pure, and let `copy_` make the change. Skip both only when nothing is
#   watching.
#
# ## Exercises
#
# **1.** Write the first Mamba's step for one sequence, with no skip and no gate. The state and `A` are `[P, 16]`, and
# $P$ is 20. `x`, `y` and the step sizes are `[P]`, and `B` and `C` are `[16]`. Each of three programs takes 8 rows.
# Update the state in place.


# %%
# The checker of exercise 1. Run it before the cell below.
@lab.exercise(hint="A step size scales a row of A. The last program's tile overhangs.")
def first_mamba_step(kernel):
    token, y = first_mamba_inputs(1, 20, 16, FP32) | {"z": None}, lab.unwritten(1, 20)
    token["A"].clamp_(min=-9)  # a step of zero would make NaN of −inf, which is not this exercise's subject
    expected_y, expected_state = lab.on_a_copy(selective_state_update_ref, "state")(**token)
    kernel[(3,)](*(token[name] for name in ("state", "x", "dt", "A", "B", "C")), y, 20)
    lab.assert_close(y, expected_y, name="y")
    lab.assert_close(token["state"], expected_state, name="the state")


# %% tags=["exercise"]
@jit
def my_mamba_step_kernel(S_ptr, x_ptr, step_ptr, A_ptr, B_ptr, C_ptr, y_ptr, P):
    p = tl.program_id(0) * 8 + tl.arange(0, 8)[:, None]
    # Load these rows of the state, fade them, and add the write. Store them, and read them with C.
    tl.store(y_ptr + p, tl.load(x_ptr + p, mask=p < P), mask=p < P)


first_mamba_step.attempt(my_mamba_step_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# The rows beyond $P$ need a mask. They need no `other=0`, since the sum runs along a row, and they are never stored.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 1, in code
@jit
def mamba_step_kernel(S_ptr, x_ptr, step_ptr, A_ptr, B_ptr, C_ptr, y_ptr, P):
    p, n = tl.program_id(0) * 8 + tl.arange(0, 8)[:, None], tl.arange(0, 16)[None, :]
    x, step = tl.load(x_ptr + p, mask=p < P), tl.load(step_ptr + p, mask=p < P)
    S, A = tl.load(S_ptr + p * 16 + n, mask=p < P), tl.load(A_ptr + p * 16 + n, mask=p < P)
    S = tl.exp(step * A) * S + step * x * tl.load(B_ptr + n)
    tl.debug_barrier()  # every thread must have loaded the old state
    tl.store(S_ptr + p * 16 + n, S, mask=p < P)
    tl.store(y_ptr + p, tl.sum(S * tl.load(C_ptr + n), axis=1, keep_dims=True), mask=p < P)


first_mamba_step.verify(mamba_step_kernel)

# %% [markdown]
# ## Sources
#
# - The function's name and arguments are those of `mamba_ssm/ops/triton/selective_state_update.py` in
#   [Mamba's library](https://github.com/state-spaces/mamba), whose kernel also notices a rate with a stride of zero.
