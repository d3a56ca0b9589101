# Extracted from chapters/2_linear_attention/16_mamba2_decoding.py. Edit there, and run `fla-book extract`.
"""One step of Mamba or Mamba-2, in place."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fla_book.ops.common.arguments import require_heads
from fla_book.ops.common.memory import load, slot_and_channels, store_if_wanted
from fla_book.ops.common.pools import open_pool, pool_row, require_pool
from fla_book.ops.recurrences.decay import softplus
from fla_book.ops.recurrences.linear.ssd.factors import rate_at
from fla_book.ops.recurrences.linear.ssd.operators import require_groups_of
from fla_book.ops.recurrences.linear.ssd.reference import fades, for_each_head, step_sizes
from fla_book.runtime import Call, accumulator, accumulator_dtype, allocate, cdiv, is_eager, is_traced, jit
from fla_book.runtime import next_power_of_2, operator, pool_operator, require_flag, require_shape, require_tensor
from fla_book.runtime import unless_empty, wants_gradient
from fla_book.runtime.stand_ins import tl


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
