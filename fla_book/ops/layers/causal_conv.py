# Extracted from chapters/5_layers_and_losses/14_causal_conv.py,
# chapters/5_layers_and_losses/15_causal_conv_backward.py. Edit there, and run `fla-book extract`.
"""The short causal convolution."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fla_book.ops.common.memory import load, load_operand, slot_and_channels, store_if_wanted
from fla_book.ops.common.numerics import quick_exp
from fla_book.ops.common.pools import Pool, clear_rows, has_pool, open_pool, pool_row, require_pool
from fla_book.ops.common.reductions import sum_partials
from fla_book.ops.common.strips import allocate_partials, strip_grid
from fla_book.ops.common.varlen import clear_tail, count_sequences, count_slots, each_sequence, find_chunk
from fla_book.ops.common.varlen import sequence_bounds
from fla_book.ops.layers.token_shift import bounds_with_slots
from fla_book.runtime import COPYABLE, Call, accumulator, accumulator_dtype, all_contiguous, allocate, cdiv
from fla_book.runtime import check_bounds, contiguous, count_sms, is_traced, jit, next_power_of_2, operator
from fla_book.runtime import pool_operator, require_choice, require_flag, require_integer, require_sequences
from fla_book.runtime import require_shape, require_tensor, sliced, unless_empty, with_halo
from fla_book.runtime.agreement import tell_other_ranks
from fla_book.runtime.stand_ins import tl


def causal_conv1d_ref(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    activation: str | None = None,
    *,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`causal_conv1d` in plain PyTorch."""
    (D, W), wide = weight.shape, accumulator_dtype(x.dtype)

    def convolve_batch(x: Tensor, residual: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        L, extended = x.shape[1], torch.cat([state.mT, x], dim=1)
        z: Any = sum(weight[:, j] * extended[:, j + 1 : j + 1 + L] for j in range(W))
        z = z if bias is None else z + bias
        return (z if activation is None else z * z.sigmoid()) + residual, extended[:, -W:].mT

    residual = x.new_zeros(()).expand_as(x) if residual is None else residual
    state = x.new_zeros(count_sequences(x, cu_seqlens), D, W) if initial_state is None else initial_state
    y, final = each_sequence(convolve_batch, [x.to(wide), residual], state.to(wide), cu_seqlens)
    return y.to(x.dtype), final.to(x.dtype).contiguous().clone() if output_final_state else None


@jit
def load_taps(weight_ptr: tl.tensor, d: tl.tensor, D: tl.constexpr, W: tl.constexpr, ACC: tl.constexpr) -> tl.tuple:
    taps: tl.tuple = ()
    for j in tl.static_range(W):
        taps += (load(weight_ptr, d * W + j, d < D, ACC),)
    return taps


@jit
def add_products(total: tl.tensor, taps: tl.tuple, rows: tl.tuple) -> tl.tensor:
    for j in tl.static_range(len(taps)):
        total += taps[j] * rows[j]
    return total


class Extended(NamedTuple):
    """Where to find one sequence, and the state in front of it."""

    x_ptr: Any
    stride: Any  # from one token of x to the next
    state_ptr: Any  # None for a state of zeros
    n: Any
    first: Any


@jit
def load_extended(
    sequence: Extended,
    t: tl.tensor,
    d: tl.tensor,
    inside: tl.tensor,
    D: tl.constexpr,
    W: tl.constexpr,
    ACC: tl.constexpr,
) -> tl.tensor:
    """Row t, counted among all the tokens. The W rows before the sequence's first are those of its state."""
    is_token = t >= sequence.first
    row = load(sequence.x_ptr, t * sequence.stride + d, inside & is_token, ACC)
    if sequence.state_ptr is not None:
        at = (sequence.n * D + d) * W + (t - sequence.first + W)
        row = tl.where(is_token, row, load(sequence.state_ptr, at, inside & ~is_token, ACC))
    return row


@jit
def load_halo(
    sequence: Extended,
    start: tl.tensor,
    end: tl.tensor,
    d: tl.tensor,
    D: tl.constexpr,
    W: tl.constexpr,
    ACC: tl.constexpr,
) -> tl.tuple:
    """The window of the token before `start`. Its oldest row is about to be dropped, and is left as zeros."""
    window: tl.tuple = (tl.zeros(d.shape, ACC),)
    for j in tl.static_range(1, W):
        window += (load_extended(sequence, start - W + j, d, (d < D) & (start < end), D, W, ACC),)
    return window


@jit
def load_row_tuple(
    ptr: tl.tensor, stride: tl.tensor, t: tl.tensor, count: tl.tensor, d: tl.tensor, D: tl.constexpr, BT: tl.constexpr
) -> tl.tuple:
    """BT rows from t on, in their own dtype. Those after the first `count` are zeros."""
    rows: tl.tuple = ()
    for i in tl.static_range(BT):
        rows += (load_operand(ptr + t * stride + d, i * stride, (d < D) & (i < count)),)
    return rows


@jit
def quick_sigmoid(z: tl.tensor) -> tl.tensor:
    root = tl.rsqrt(1 + quick_exp(-z))
    return root * root


def as_rows(x: Tensor) -> Tensor:
    """`[B, T, D]` as `[B · T, D]`. It is a view if the tokens are evenly spaced, and each one is contiguous."""
    rows = x.flatten(0, 1)
    return rows if rows.stride(1) == 1 else rows.contiguous()


def alignment(*matrices: Tensor) -> int:
    return math.gcd(8, *(rows.stride(0) for rows in matrices))


@jit(do_not_specialize=["stride", "N", "T"])
def causal_conv_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    initial_ptr: tl.tensor,
    y_ptr: tl.tensor,
    final_ptr: tl.tensor,
    pool: tl.tuple,
    cu_seqlens: tl.tensor,
    stride: tl.int64,
    N: tl.int64,
    T: tl.int64,
    C: tl.constexpr,
    D: tl.constexpr,
    W: tl.constexpr,
    SILU: tl.constexpr,
    ALIGN: tl.constexpr,
    BT: tl.constexpr,
    BD: tl.constexpr,
    BW: tl.constexpr,
    STAGES: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    slot, d = slot_and_channels(D, BD)
    n, c, start, end = find_chunk(slot, cu_seqlens, N, T, C)
    first, stop = sequence_bounds(cu_seqlens, n, T)
    if pool is not None:
        row = pool_row(pool, n)
        if row < 0:
            clear_rows(y_ptr, d, d < D, start, end, D)
            return
        initial_ptr += row * pool.stride - n * D * W
        final_ptr = initial_ptr
    sequence = Extended(x_ptr, stride // ALIGN * ALIGN, initial_ptr, n, first)
    taps = load_taps(weight_ptr, d, D, W, ACC)
    bias = tl.zeros([BD], ACC) if bias_ptr is None else load(bias_ptr, d, d < D, ACC)
    window = load_halo(sequence, start, end, d, D, W, ACC)

    length = (end - start).to(tl.int32)  # a 64-bit comparison would take two instructions
    for done in tl.range(0, length, BT, num_stages=STAGES):
        t, left = start + done, length - done
        rows = load_row_tuple(x_ptr, sequence.stride, t, left, d, D, BT)
        if residual_ptr is not None:
            residuals = load_row_tuple(residual_ptr, D, t, left, d, D, BT)
        for i in tl.static_range(BT):
            window = window[1:] + (rows[i].to(ACC),)
            z = add_products(bias, taps, window)
            y = z * quick_sigmoid(z) if SILU else z
            if residual_ptr is not None:
                y += residuals[i].to(ACC)
            tl.store(y_ptr + t * D + d + i * D, y, mask=(d < D) & (i < left))

    if final_ptr is not None and c == 0:
        features, j = d[:, None], tl.arange(0, BW)[None, :]
        inside = (features < D) & (j < W)
        final = load_extended(sequence, stop - W + j, features, inside, D, W, ACC)
        if pool is not None:
            tl.debug_barrier()  # every thread must have read the old state
        tl.store(final_ptr + (n * D + features) * W + j, final, mask=inside)


CONV_CHUNK = 16
CONV_STAGES = 3


class ConvTiles(NamedTuple):
    BT: int
    BD: int
    warps: int


def conv_tiles(x: Tensor, W: int) -> ConvTiles:
    per_thread = 4 if W <= 4 and x.dtype != torch.float64 else 2
    BD = min(next_power_of_2(x.shape[2]), 4 * 32 * per_thread)
    return ConvTiles(BT=max(W, 4), BD=BD, warps=cdiv(BD, 32 * per_thread))


class ConvOptions(NamedTuple):
    silu: bool
    keep_final: bool


def run_conv(inputs: Any, final: Tensor | None, pool: Pool | None, cu_seqlens: Tensor | None, silu: bool) -> Tensor:
    """`inputs` are x, the weight, the bias, the residual and the initial states. Those last are read as they lie."""
    x, weight, bias, residual, initial = inputs
    N, (B, T, D), W = count_sequences(x, cu_seqlens), x.shape, weight.shape[1]
    check_bounds(cu_seqlens, total=T)
    y = x.new_empty(B, T, D)
    if not is_traced(x):
        rows, bounds, tiles = as_rows(x), bounds_with_slots(x, cu_seqlens), conv_tiles(x, W)
        grid = (count_slots(x, bounds, CONV_CHUNK) * cdiv(D, tiles.BD),)
        pointers = rows, *all_contiguous((weight, bias, residual)), initial, y, final, pool, bounds
        sizes = rows.stride(0), N, T, CONV_CHUNK, D, W
        constants = silu, alignment(rows), tiles.BT, tiles.BD, next_power_of_2(W), CONV_STAGES
        causal_conv_kernel[grid](*pointers, *sizes, *constants, accumulator(x.dtype), num_warps=tiles.warps)
        clear_tail(cu_seqlens, y)
    return y


@operator
def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    options: ConvOptions,
) -> tuple[Tensor, Tensor]:
    final = allocate(x, (count_sequences(x, cu_seqlens), *weight.shape), x.dtype if options.keep_final else None)
    inputs = x, weight, bias, residual, contiguous(initial)
    return run_conv(inputs, final if options.keep_final else None, None, cu_seqlens, options.silu), final


class RowGradients(NamedTuple):
    dx_ptr: Any
    dinitial_ptr: Any
    dfinal_ptr: Any


@jit
def finish_row(
    gradient: tl.tensor,
    s: tl.tensor,
    is_own_token: tl.tensor,
    is_own_state: tl.tensor,
    pointers: RowGradients,
    sequence: Extended,
    stop: tl.tensor,
    d: tl.tensor,
    D: tl.constexpr,
    W: tl.constexpr,
) -> None:
    """Add the final state's share to the gradient of row s, and store it if the row is this program's."""
    state = (sequence.n * D + d) * W
    if pointers.dfinal_ptr is not None and (s >= stop - W) & (s < stop):
        gradient += load(pointers.dfinal_ptr, state + (s - stop + W), d < D, gradient.dtype)
    if pointers.dinitial_ptr is not None and is_own_state:
        tl.store(pointers.dinitial_ptr + state + (s - sequence.first + W), gradient, mask=d < D)
    store_if_wanted(pointers.dx_ptr, s * D + d, gradient, (d < D) & is_own_token)


@jit
def add_scaled(totals: tl.tuple, scale: tl.tensor, rows: tl.tuple) -> tl.tuple:
    updated: tl.tuple = ()
    for j in tl.static_range(len(totals)):
        updated += (totals[j] + scale * rows[j],)
    return updated


@jit(do_not_specialize=["x_stride", "dy_stride", "slots", "N", "T", "C"])
def causal_conv_backward_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    initial_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    pointers: RowGradients,
    dweight_ptr: tl.tensor,
    dbias_ptr: tl.tensor,
    dresidual_ptr: tl.tensor,
    cu_seqlens: tl.tensor,
    x_stride: tl.int64,
    dy_stride: tl.int64,
    slots: tl.int64,
    N: tl.int64,
    T: tl.int64,
    C: tl.int64,
    D: tl.constexpr,
    W: tl.constexpr,
    SILU: tl.constexpr,
    ALIGN: tl.constexpr,
    BT: tl.constexpr,
    BD: tl.constexpr,
    STAGES: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    turn, d = slot_and_channels(D, BD)
    x_stride, dy_stride = x_stride // ALIGN * ALIGN, dy_stride // ALIGN * ALIGN
    taps, zero = load_taps(weight_ptr, d, D, W, ACC), tl.zeros([BD], ACC)
    bias = zero if bias_ptr is None else load(bias_ptr, d, d < D, ACC)
    dtaps, dbias = (zero,) * W, zero

    for slot in tl.range(turn, slots, tl.num_programs(0) // tl.cdiv(D, BD)):
        n, c, start, end = find_chunk(slot, cu_seqlens, N, T, C)
        first, stop = sequence_bounds(cu_seqlens, n, T)
        sequence = Extended(x_ptr, x_stride, initial_ptr, n, first)
        window, dz_window = load_halo(sequence, start, end, d, D, W, ACC), (zero,) * W
        finish_row(zero, first - W, False, c == 0, pointers, sequence, stop, d, D, W)

        length = (end - start).to(tl.int32)
        readable = (tl.minimum(end + W - 1, stop) - start).to(tl.int32)
        for done in tl.range(0, length + W - 1, BT, num_stages=STAGES):
            rows = load_row_tuple(x_ptr, x_stride, start + done, readable - done, d, D, BT)
            dy = load_row_tuple(dy_ptr, dy_stride, start + done, readable - done, d, D, BT)
            for i in tl.static_range(BT):
                window = window[1:] + (rows[i].to(ACC),)
                dz, is_own = dy[i].to(ACC), done + i < length
                store_if_wanted(dresidual_ptr, (start + done + i) * D + d, dz, (d < D) & is_own)
                if SILU:
                    z = add_products(bias, taps, window)
                    sigmoid = quick_sigmoid(z)
                    dz *= sigmoid * (1 + z * (1 - sigmoid))
                own_dz = tl.where(is_own, dz, 0)
                dtaps, dbias = add_scaled(dtaps, own_dz, window), dbias + own_dz

                dz_window = (dz,) + dz_window[:-1]
                gradient, behind = add_products(zero, taps, dz_window), done + i - (W - 1)
                is_own_token, is_own_state = (behind >= 0) & (behind < length), (behind < 0) & (c == 0)
                finish_row(gradient, start + behind, is_own_token, is_own_state, pointers, sequence, stop, d, D, W)

    for j in tl.static_range(W):
        store_if_wanted(dweight_ptr, (turn * D + d) * W + j, dtaps[j], d < D)
    store_if_wanted(dbias_ptr, turn * D + d, dbias, d < D)


def backward_chunk(x: Tensor, strips: int) -> int:
    tokens_per_program = x.shape[0] * x.shape[1] * strips // (4 * count_sms(x))
    return min(max(next_power_of_2(tokens_per_program), CONV_CHUNK), 256)


class ConvBackwardOptions(NamedTuple):
    silu: bool
    dx: torch.dtype | None
    dweight: torch.dtype | None
    dbias: torch.dtype | None
    dresidual: torch.dtype | None
    dinitial: torch.dtype | None


@operator
def convolve_backward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    dy: Tensor,
    dfinal: Tensor | None,
    options: ConvBackwardOptions,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    N, T, (D, W) = count_sequences(x, cu_seqlens), x.shape[1], weight.shape
    dx, dresidual = allocate(x, x.shape, options.dx), allocate(x, x.shape, options.dresidual)
    dweight, dbias = allocate(x, (D, W), options.dweight), allocate(x, (D,), options.dbias)
    dinitial = allocate(x, (N, D, W), options.dinitial)
    if is_traced(x):
        return dx, dweight, dbias, dresidual, dinitial

    rows, dy_rows, bounds, tiles = as_rows(x), as_rows(dy), bounds_with_slots(x, cu_seqlens), conv_tiles(x, W)
    strips = cdiv(D, tiles.BD)
    C = backward_chunk(x, strips)
    slots = count_slots(x, bounds, C)
    P, _ = strip_grid(x, slots, strips, per_sm=32)
    dweight_partials, dbias_partials = allocate_partials(dweight, P), allocate_partials(dbias, P)
    inputs = rows, *all_contiguous((weight, bias, initial)), dy_rows
    dx_ptr, dinitial_ptr = unless_empty(dx, dinitial)
    gradients = RowGradients(dx_ptr, dinitial_ptr, contiguous(dfinal))
    pointers = *inputs, gradients, *unless_empty(dweight_partials, dbias_partials, dresidual), bounds
    sizes = rows.stride(0), dy_rows.stride(0), slots, N, T, C, D, W
    constants = options.silu, alignment(rows, dy_rows), tiles.BT, tiles.BD, CONV_STAGES, accumulator(x.dtype)
    causal_conv_backward_kernel[(P * strips,)](*pointers, *sizes, *constants, num_warps=tiles.warps)
    sum_partials(dweight_partials, dweight)
    sum_partials(dbias_partials, dbias)
    clear_tail(cu_seqlens, dx, dresidual)
    return dx, dweight, dbias, dresidual, dinitial


@convolve.backward(saving=["x", "weight", "bias", "initial", "cu_seqlens"], outputs=["y", "final"])
def conv_gradients(call: Call, dy: Tensor | None, dfinal: Tensor | None) -> dict[str, Tensor]:
    names = "x", "weight", "bias", "residual", "initial"
    dy = torch.zeros_like(call.x) if dy is None else dy
    dfinal = dfinal if call.options.keep_final else None
    options = ConvBackwardOptions(call.options.silu, *call.gradient_dtypes(*names))
    results = convolve_backward(call.x, call.weight, call.bias, call.initial, call.cu_seqlens, dy, dfinal, options)
    return dict(zip(names, results, strict=True))


WIDEST_CONV = 8
CONV_ACTIVATIONS = None, "silu", "swish"


@pool_operator
def convolve_in_pool(
    inputs: list[Tensor | None], pool: Tensor, indices: Tensor, cu_seqlens: Tensor | None, silu: bool
) -> Tensor:
    return run_conv((*inputs, pool), pool, open_pool(pool, indices), cu_seqlens, silu)


def require_conv_tensors(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
) -> None:
    require_tensor("x", x, "B T D")
    require_sequences("x", x, cu_seqlens)
    require_tensor("weight", weight, "D W", device=x.device)
    N, D, W = count_sequences(x, cu_seqlens), x.shape[2], weight.shape[1]
    require_shape("weight", weight, (D, W), "a row for each feature of x", x.device)
    if not 1 <= W <= WIDEST_CONV:
        raise ValueError(f"weight has a width of {W}; expected from 1 to {WIDEST_CONV}")
    if bias is not None:
        require_shape("bias", bias, (D,), "one number for each feature", x.device)
    if residual is not None:
        require_shape("residual", residual, x.shape, "like x", x.device)
    if initial_state is not None:
        require_shape("initial_state", initial_state, (N, D, W), "the last W inputs of each sequence", x.device)


def require_mask(mask: Tensor, x: Tensor, cu_seqlens: Tensor | None) -> None:
    require_tensor("mask", mask, dtypes=COPYABLE, device=x.device)
    if mask.shape != x.shape[:2]:
        raise ValueError(f"mask has shape {list(mask.shape)}; expected {list(x.shape[:2])}, the tokens of x")
    if cu_seqlens is not None:
        raise ValueError("mask is given with cu_seqlens; expected at most one of the two")


@sliced("x")
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    activation: str | None = None,
    *,
    cu_seqlens: Tensor | None = None,
    state_pool: Tensor | None = None,
    state_indices: Tensor | None = None,
    process_group: Any = None,
) -> tuple[Tensor, Tensor | None]:
    """A depthwise convolution over each token and the W − 1 before it: `activation(conv(x) + bias) + residual`.

    Args:
        x: `[B, T, D]`. A slice of the columns of a wider tensor is read in place.
        weight: `[D, W]`, with W from 1 to 8. Its last column multiplies the token itself.
        bias: `[D]`.
        residual: Shaped like `x`.
        initial_state: `[N, D, W]`, the W inputs before each sequence, oldest first. Without it, they are zero.
        output_final_state: Also return the last W inputs. After fewer than W tokens, some are the initial state's.
        activation: None, or `"silu"`, which may be spelt `"swish"`.
        cu_seqlens: The `[N + 1]` bounds of packed sequences. B is then 1.
        state_pool: In place of `initial_state`, any number of states. Sequence n starts from row `state_indices[n]`,
            and overwrites it. The call then returns no state, and has no gradient.
        state_indices: `[N]` integers. A negative one marks padding, which gets zeros and touches no row.
        process_group: Each of its ranks passes an equal slice of the T axis, in order. `cu_seqlens` and both states
            describe the whole.

    Returns:
        A tensor like `x`, and the final state or None. The state is a new tensor, with the dtype of `x`.
    """
    require_conv_tensors(x, weight, bias, residual, initial_state, cu_seqlens)
    require_flag("output_final_state", output_final_state)
    require_choice("activation", activation, CONV_ACTIVATIONS)
    options = ConvOptions(silu=activation is not None, keep_final=output_final_state)
    if has_pool(state_pool, state_indices, initial_state):
        if process_group is not None:
            raise ValueError("state_pool is given with process_group; expected at most one of the two")
        require_pool(state_pool, state_indices, count_sequences(x, cu_seqlens), weight.shape, x)
        return convolve_in_pool([x, weight, bias, residual], state_pool, state_indices, cu_seqlens, options.silu), None
    if process_group is not None:
        x, initial_state = with_halo(x, initial_state, count_sequences(x, cu_seqlens), weight.shape[1], process_group)
    y, final = convolve(x, weight, bias, residual, initial_state, cu_seqlens, options)
    return y, final if output_final_state else None


class ShortConvolution(nn.Conv1d):
    """`causal_conv1d` with a `[D, 1, W]` weight of its own, and a bias if asked for.

    A call returns the output and the new cache, and never modifies the cache that it was given. `backend` has no
    effect, and is kept as an attribute because fla's layers read it.
    """

    def __init__(
        self,
        hidden_size: int,
        kernel_size: int,
        bias: bool = False,
        activation: str | None = "silu",
        backend: str | None = "triton",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        D = require_integer("hidden_size", hidden_size, at_least=1)
        W = require_integer("kernel_size", kernel_size, at_least=1, at_most=WIDEST_CONV)
        require_flag("bias", bias)
        require_choice("activation", activation, CONV_ACTIVATIONS)
        super().__init__(D, D, W, padding=W - 1, groups=D, bias=bias, device=device, dtype=dtype)
        self.hidden_size, self.activation, self.backend = D, activation, backend

    @property
    def state_size(self) -> int:
        """How many numbers the cache holds for each sequence."""
        return self.hidden_size * self.kernel_size[0]

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        residual: Tensor | None = None,
        mask: Tensor | None = None,
        cache: Tensor | None = None,
        output_final_state: bool = False,
        cu_seqlens: Tensor | None = None,
        **where: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """`mask` is `[B, T]`, and multiplies `x`: it is 0 for padding. `cache` is the initial state.

        The other keywords are those of `causal_conv1d`: `state_pool`, `state_indices` and `process_group`.
        """
        if mask is not None:
            self._require_inputs(x, mask, cu_seqlens, where.get("process_group"))
            factor = mask[..., None].to(x.dtype)
            x = torch.where(factor == 0, 0, x) * factor  # padding may hold NaN
        return self.step(x, residual, cache, output_final_state, cu_seqlens, **where)

    def step(
        self,
        x: Tensor,
        residual: Tensor | None,
        cache: Tensor | None,
        output_final_state: bool = False,
        cu_seqlens: Tensor | None = None,
        **where: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """A call with no mask, usually of one token for each sequence."""
        self._require_inputs(x, None, cu_seqlens, where.get("process_group"))
        weight = self.weight.squeeze(1)
        return causal_conv1d(
            x, weight, self.bias, residual, cache, output_final_state, self.activation, cu_seqlens=cu_seqlens, **where
        )

    def _require_inputs(self, x: Tensor, mask: Tensor | None, cu_seqlens: Tensor | None, process_group: Any) -> None:
        try:
            require_tensor("x", x, "B T D")
            if x.shape[2] != self.hidden_size:
                raise ValueError(f"x has {x.shape[2]} features; expected {self.hidden_size}, the module's hidden_size")
            if mask is not None:
                require_mask(mask, x, cu_seqlens)
        except (TypeError, ValueError) as error:
            tell_other_ranks(error, process_group, [x, self.weight])
            raise

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, {self.kernel_size[0]}, bias={self.bias is not None}, activation={self.activation}"
