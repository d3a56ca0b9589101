# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Back through the short convolution
#
# **Needs:** [Normalisation](02_normalisation.py); [The short convolution](14_causal_conv.py).
#
# [The last chapter](14_causal_conv.py) slid a window of rows down each sequence. Its backward pass needs the value $z$
# that went into the activation, which we did not keep, and each token's gradient needs $W$ of those. Here we make each
# $z$ again just once, and slide a second window behind the first. Then we add the public function, and the module that
# a Gated DeltaNet layer holds.

# %%
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor, nn

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP32, in_pieces
from fla_book.checks.layers.causal_conv import CONV_CASES, CONV_SIZES, as_slice, conv_inputs, conv_peers
from fla_book.ops.common.memory import load, slot_and_channels, store_if_wanted
from fla_book.ops.common.pools import has_pool, open_pool, require_pool
from fla_book.ops.common.reductions import sum_partials
from fla_book.ops.common.strips import allocate_partials, strip_grid
from fla_book.ops.common.varlen import (
    clear_tail,
    count_sequences,
    count_slots,
    find_chunk,
    sequence_bounds,
)
from fla_book.ops.layers.causal_conv import (
    CONV_CHUNK,
    CONV_STAGES,
    ConvOptions,
    Extended,
    add_products,
    alignment,
    as_rows,
    causal_conv1d_ref,
    conv_tiles,
    convolve,
    load_halo,
    load_row_tuple,
    load_taps,
    quick_sigmoid,
    run_conv,
)
from fla_book.ops.layers.token_shift import bounds_with_slots
from fla_book.runtime import (
    COPYABLE,
    Call,
    accumulator,
    all_contiguous,
    allocate,
    cdiv,
    contiguous,
    count_sms,
    is_traced,
    jit,
    next_power_of_2,
    operator,
    pool_operator,
    require_choice,
    require_flag,
    require_integer,
    require_sequences,
    require_shape,
    require_tensor,
    sliced,
    unless_empty,
    with_halo,
)
from fla_book.runtime.agreement import tell_other_ranks

# %% [markdown]
# ## The gradients
#
# Recall the forward pass, in which the rows before $x_0$ are the initial state:
#
# $$
# z_t = b + \sum_{j=0}^{W-1} w_j\, x_{t - (W-1) + j}, \qquad y_t = z_t\, \sigma(z_t) .
# $$
#
# The sigmoid's derivative is $\sigma\, (1 - \sigma)$, so the product rule takes us back through the activation. The
# bias and the taps then sum over all the tokens:
#
# $$
# \begin{aligned}
# dz_t &= dy_t\; \sigma(z_t)\, \bigl(1 + z_t\, (1 - \sigma(z_t))\bigr), \\
# db &= \sum_t dz_t, \\
# dw_j &= \sum_t dz_t\; x_{t - (W-1) + j} .
# \end{aligned}
# $$
#
# Row $s$ of the extended sequence was in $W$ windows. It met the last tap in its own, and the first tap $W - 1$ tokens
# later. So its gradient is a convolution too, which looks ahead and takes the taps in the opposite order:
#
# $$
# dx_s = \sum_{j=0}^{W-1} w_j\; dz_{s + (W-1) - j} .
# $$
#
# Here $dz$ is zero outside the sequence. The formula holds for the initial state's rows as well. The last $W$ rows were
# also returned as the final state, so they add its upstream gradient, `dfinal`. The residual's gradient is just $dy$.

# %%
L, W = 6, 4
shapes = [(1, L, 3), (3, W), (3,), (1, 3, W)]
x, weight, bias, initial = leaves = [lab.randn(*shape, dtype=torch.float64).requires_grad_() for shape in shapes]
outputs = causal_conv1d_ref(x, weight, bias, None, initial, output_final_state=True, activation="silu")
dy, dfinal = map(torch.randn_like, outputs)
dx, dweight, dbias, dinitial = torch.autograd.grad(outputs, leaves, (dy, dfinal))

z, _ = causal_conv1d_ref(x, weight, bias, None, initial)
dz = dy * z.sigmoid() * (1 + z * (1 - z.sigmoid()))
lab.assert_close(dbias, dz.sum((0, 1)))

extended = torch.cat([initial.mT, x], dim=1)
for j in range(W):
    lab.assert_close(dweight[:, j], (dz * extended[:, j + 1 : j + 1 + L]).sum((0, 1)))

padded = torch.nn.functional.pad(dz, (0, 0, W, W - 1))
dextended = sum(weight[:, j] * padded[:, W - 1 - j :][:, : W + L] for j in range(W))
dextended[:, -W:] += dfinal.mT
lab.assert_close(torch.cat([dinitial.mT, dx], dim=1), dextended)

# %% [markdown]
# ## The cost
#
# The backward must read $dy$ and $x$, and write $dx$. With the forward's two, the floor is five passes. There are three
# ways to come by $z$.
#
# | Way | Passes in all | Sigmoids for each element, in the backward |
# |---|---|---|
# | One kernel makes $z$ again and writes $dz$, and a second reads that | 2 + 3 + 2 = 7 | 1 |
# | One kernel, which loads shifted tiles and makes $z$ again for each tap | 5 | $W$ |
# | One kernel, which keeps the last $W$ rows of $dz$ in registers | 5 | 1 |
#
# By [our count](14_causal_conv.py#The-cost), three passes pay for just under 60 instructions an element. To make one
# $dz$ takes about 15, so at a width of four the second way has spent them all before it forms any gradient. We take the
# third, which comes to about 35.
#
# ## The kernel
#
# ### Two windows
#
# A program walks down its chunk as before. At token $t$ it has the window of $x$, from which it makes $z_t$, then
# $dz_t$, and that token's term of each $dw_j$. It pushes $dz_t$ into a second window, newest first, which is the order
# that the taps need. That completes the gradient of the row $W - 1$ tokens back.

# %% tags=["figure"]
lab.draw_boxes(
    "A chunk of tokens 4 to 9 with W = 3: it reads x from 2 to 11, makes dz from 4 to 11, and writes dx from 4 to 9",
    {
        "With W = 3, the chunk of tokens 4 to 9 reads these rows of x": [
            *(lab.Boxes([2, 3], 1), lab.Boxes(range(4, 10), 0), lab.Boxes([10, 11], 1)),
        ],
        "It makes these rows of dz. Only its own count towards dw.": [
            *(lab.Boxes(["", ""]), lab.Boxes(range(4, 10), 0), lab.Boxes([10, 11], 1)),
        ],
        "Each step writes the row of dx from two tokens before": [
            *(lab.Boxes([""] * 4), lab.Boxes(range(4, 10), 2)),
        ],
    },
)

# %% [markdown]
# So the writing lags behind the reading, and the program must walk $W - 1$ tokens past its chunk's end. It has a halo
# on both sides. The next chunk's program makes those rows of $dz$ too, and only one of the two may count them in $dw$.
# Past the *sequence's* end we load zeros for $dy$, which make $dz$ zero.
#
# The first $W - 1$ steps complete rows before the chunk. Usually they belong to another program, and lack the terms
# that came earlier, so we drop them. But in chunk 0 nothing came earlier, and they are the initial state's gradient.
#
# One function finishes a row and sends it to the right place. Its two `if`s on positions are true for only a few rows
# of a sequence, and spare all the others the states' scattered addresses.


# %% tags=["ops"] module="layers.causal_conv"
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


# %% [markdown]
# ### The walk
#
# Each strip has $P$ programs, which take turns at the slots, and keep
# [partial sums](02_normalisation.py#The-gradient-of-a-parameter) for the taps and the bias.
#
# The state's oldest row is in no window, so the loop never comes to it. We finish that row before the loop, with a
# gradient of zero. If the sequence is empty, the row went straight into the final state, and `finish_row` adds that
# gradient.


# %% tags=["ops"] module="layers.causal_conv"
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


# %% [markdown]
# ### Launching
#
# The tiles are the forward's, but here the chunks should be long, since each program ends by writing its partial sums,
# and each chunk repeats $W - 1$ steps. For 8,192 tokens of 8,192 features, chunks of 256 take 0.16 ms and chunks of 16
# take 0.23. With 512 tokens it is the other way round, 0.056 against 0.030, because long chunks leave SMs idle. So we
# take the longest, up to 256, that gives each SM about four programs. Each chunk then has a program of its own, up to
# 32 for each SM, and beyond that the programs take turns. The length is an ordinary argument, and a new one compiles
# nothing.
#
# When the output is joined to other columns, $dy$ is a slice too, so it gets a stride of its own. Only the inputs are
# saved. [`strip_grid` and `allocate_partials`](08_mixing.py#Launching) choose $P$ and make the buffers, and
# [`bounds_with_slots`](10_token_shift.py) serves as before.


# %% tags=["ops"] module="layers.causal_conv"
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


# %% [markdown]
# ## The function and the module
#
# The windows live in registers, so we put a limit on the width. It is twice what models use.
#
# In place of an initial state, the function takes
# [a server's pool](../2_linear_attention/10_gla_operators.py#Where-the-states-are). With a `process_group`, each GPU
# holds [a slice of the tokens](../6_models/09_context_parallelism.py), and `with_halo` fetches the few before it.


# %% tags=["ops"] module="layers.causal_conv"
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


# %% tags=["api"] module="layers.causal_conv"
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


# %% [markdown]
# The module is an `nn.Conv1d` with a group for each feature. From that it inherits its initial weights, and the
# `[D, 1, W]` shape in which checkpoints store them. It calls the state a *cache*.


# %% fold="The module" tags=["api"] module="layers.causal_conv"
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


# %% [markdown]
# ## Checks
#
# The cases are the last chapter's, now with every gradient. [`in_pieces`](../2_linear_attention/03_states.py) feeds a
# stream piece by piece, and hands the state on. Most pieces are shorter than the width, so a gradient must pass back
# through several states to reach its token.


# %% tags=["checks"] module="layers.causal_conv"
@lab.check(*CONV_CASES)
def conv_matches_reference(**case: Any) -> None:
    lab.assert_matches_reference(causal_conv1d, causal_conv1d_ref, **conv_inputs(**case))


@lab.check(lab.case(lengths=None), lab.case(lengths=[2, 0, 5]))
def conv_passes_gradcheck(lengths: list[int] | None) -> None:
    lab.assert_gradcheck(causal_conv1d, **conv_inputs((1, 7, 3), 3, torch.float64, lengths))


@lab.check()
def conv_streams() -> None:
    streamed = in_pieces(causal_conv1d, [5, 1, 0, 2, 1], ["x", "residual"], "initial_state")
    lab.assert_matches_reference(streamed, causal_conv1d_ref, **conv_inputs((2, 9, 8)))


# %% [markdown]
# One check makes $dy$ a slice, with another stride than that of $x$. Another is for a server that pads its batch with
# empty sequences, whose states may hold anything. Their programs still take $W - 1$ steps, in which $dz$ is zero. But
# zero times NaN is NaN, which is why `load_halo` reads nothing for an empty chunk.


# %% tags=["checks"] module="layers.causal_conv"
@lab.check(lab.case(shape=(2, 9, 8), dtype=FP32), lab.full_size(shape=(2, 4099, 2048), dtype=BF16))
def conv_takes_a_sliced_gradient(shape: tuple[int, int, int], dtype: torch.dtype) -> None:
    inputs, dy = conv_inputs(shape, dtype=dtype, has="bias", beside=8), as_slice(lab.randn(*shape, dtype=dtype), 24)
    actual = lab.evaluate(causal_conv1d, inputs, [dy])
    for name, exact in lab.evaluate_exactly(causal_conv1d_ref, inputs, [dy]).items():
        lab.assert_close(actual[name], exact, dtype=dtype, name=name)


@lab.check()
def conv_ignores_an_unused_state() -> None:
    inputs, upstream = conv_inputs((1, 5, 4), lengths=[5, 0]), [lab.randn(1, 5, 4), lab.randn(2, 4, 4)]
    inputs["initial_state"][1] = torch.nan
    results = lab.evaluate(causal_conv1d, inputs, upstream)
    assert all(each.isfinite().all() for name, each in results.items() if name.startswith("gradient"))


# %%
lab.run(conv_matches_reference, conv_passes_gradcheck, conv_streams)
lab.run(conv_takes_a_sliced_gradient, conv_ignores_an_unused_state)

# %% [markdown]
# The likely slip is to end the walk where the chunk ends. The outputs are then right, and so are the gradients of the
# weights. Only the last $W - 1$ rows of each chunk's $dx$ miss what the next chunk owes them. We can imitate that by
# cutting the gradient between two chunks.


# %%
def stops_at_the_chunk(x, weight, **others):
    y, state = causal_conv1d_ref(x[:, :256], weight, output_final_state=True, activation="silu")
    rest, _ = causal_conv1d_ref(x[:, 256:], weight, initial_state=state.detach(), activation="silu")
    return torch.cat([y, rest], dim=1), None


with lab.rejected():
    lab.assert_matches_reference(stops_at_the_chunk, causal_conv1d_ref, **conv_inputs((1, 512, 16), 4, BF16, has=""))


# %% tags=["checks"] module="layers.causal_conv"
@lab.example(causal_conv1d, causal_conv1d_ref, stepwise=True)
def conv_example(sample: lab.Sample) -> dict[str, Any]:
    D, W = sample.H * sample.D, sample.choose(4, 4, 3, 2)
    return {
        "x": sample.tokens(D),
        "weight": sample.parameter(D, W),
        "bias": sample.choose(None, sample.parameter(D)),
        "residual": sample.choose(None, sample.tokens(D)),
        "initial_state": sample.choose(None, sample.per_sequence(D, W)),
        "output_final_state": sample.choose(False, True),
        "activation": sample.choose(None, "silu", "swish"),
        "cu_seqlens": sample.cu_seqlens(),
    }


# %% [markdown]
# ## Performance
#
# We time the last chapter's workload, now in both directions.


# %% tags=["checks"] module="layers.causal_conv"
@lab.benchmark(
    "Short convolution with SiLU, forward and backward, 1 × T × 8192, width 4",
    sizes=CONV_SIZES,
    target=lab.NearFloor(1.2),
    variants={
        "packed sequences": {"packed": True},
        "an odd length": {"T": 32771},
        "ten times the length": {"T": 327680},
        "a slice of a wider tensor": {"beside": 4120},
    },
    decodes=True,
)
def conv_speed(T: int = 32768, packed: bool = False, beside: int = 0) -> lab.Workload:
    lengths = lab.mixed_lengths(T) if packed else None
    inputs = conv_inputs((1, T, 8192), dtype=BF16, lengths=lengths, has="", beside=beside)
    least_bytes = 5 * inputs["x"].nbytes
    return lab.Workload(causal_conv1d, causal_conv1d_ref, inputs, least_bytes, backward=True, peers=conv_peers())


# %%
lab.show(conv_speed)

# %% [markdown]
# At 32,768 tokens the backward's kernels take about 0.59 ms, where the floor for its three passes is 0.53. Halos and
# partial sums are a part of that gap, which the second exercise counts. Both directions together take 0.95 ms, which is
# within a tenth of the floor of five passes, and packed sequences add under 1%. fla takes over twice as long, nearly
# all of the difference in its backward.
#
# Narrower windows are hardly faster, as we should expect of a kernel that is memory-bound. A width of 8 takes a quarter
# longer. With 8,191 features the rows are not aligned, and the time grows by a third.
#
# ## Takeaways
#
# - The transpose of a convolution that looks back is one that looks ahead, with the taps reversed.
# - To make a value again is cheaper than to store it, provided that it is made only once. A window in registers lets
#   several outputs share it.
# - Where the halos of two programs overlap, exactly one of them must own each term of a sum.
#
# ## Exercises
#
# **1.** With no activation, $dz$ is $dy$. Write a kernel for $dx$, for one sequence and a width of three. `dy` and `dx`
# are `[T, D]`, `weight` is `[D, 3]`, and $D$ is a power of two. Each of the `cdiv(T, C)` programs takes a chunk. Walk
# it backwards, so that nothing lags, and keep the window in two plain variables.


# %%
# The checker of exercise 1. Run it before the cell below.
@lab.exercise(hint="The last tap meets the token's own dy. The halo lies after the chunk, unless the sequence ends.")
def looking_ahead(kernel):
    x, weight, dy, dx = lab.randn(1, 9, 8).requires_grad_(), lab.randn(8, 3), lab.randn(1, 9, 8), lab.unwritten(1, 9, 8)
    kernel[(cdiv(9, 4),)](dy, weight, dx, 9, C=4, D=8)
    lab.assert_close(dx, *torch.autograd.grad(causal_conv1d_ref(x, weight)[0], x, dy), name="dx")


# %% tags=["exercise"]
@jit
def my_look_ahead_kernel(dy_ptr, weight_ptr, dx_ptr, T, C: tl.constexpr, D: tl.constexpr):
    end, d = (tl.program_id(0) + 1) * C, tl.arange(0, D)
    # Load the taps and the halo. Then, for t from end - 1 down: load dy, store dx, and slide the window.


looking_ahead.attempt(my_look_ahead_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# Walking backwards, the two later rows of $dy$ have just been seen. Rows from $T$ on load as zeros.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 1, in code
@jit
def look_ahead_kernel(dy_ptr, weight_ptr, dx_ptr, T, C: tl.constexpr, D: tl.constexpr):
    end, d = (tl.program_id(0) + 1) * C, tl.arange(0, D)
    w0, w1, w2 = load_taps(weight_ptr, d, D, 3, tl.float32)
    one_ahead = load(dy_ptr, end * D + d, end < T, tl.float32)
    two_ahead = load(dy_ptr, (end + 1) * D + d, end + 1 < T, tl.float32)
    for done in range(C):
        t = end - 1 - done
        dy = load(dy_ptr, t * D + d, t < T, tl.float32)
        tl.store(dx_ptr + t * D + d, w2 * dy + w1 * one_ahead + w0 * two_ahead, mask=t < T)
        one_ahead, two_ahead = dy, one_ahead


looking_ahead.verify(look_ahead_kernel)

# %% [markdown]
# **2.** Suppose that every chunk has a program of its own. In 16 bits, with $W = 4$ and chunks of $C$ tokens, how much
# do the halos and the partial sums add to the backward's three passes? How long must a chunk be to keep that under 5%?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# For each feature, a chunk's own rows are $6C$ bytes. Its halos are six rows of $x$ and three of $dy$, or 18 bytes. Its
# four partial sums are written and read in `float32`, which is 32 more. So they add $50 / 6C$, which is under 5% from
# 167 tokens on. That is an upper bound, since some of those bytes never leave the L2 cache.
#
# </details>
#
# ## Sources
#
# - The module's arguments, attributes and methods are those of `ShortConvolution` in
#   [fla](https://github.com/fla-org/flash-linear-attention), as `fla/layers/gated_deltanet.py` uses it.
