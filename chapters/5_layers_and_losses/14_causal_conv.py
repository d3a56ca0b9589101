# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # The short convolution
#
# **Needs:** [Cumulative sums within chunks](../1_triton/04_local_cumsum.py); [The l2 norm](../1_triton/07_l2_norm.py).
#
# Before the queries, keys and values of Gated DeltaNet reach [its recurrence](../3_delta_rules/08_gated_deltanet.py),
# each passes through a convolution over the last few tokens, usually four. Mamba has the same step. With it a key can
# describe the words before this one, so that the memory learns what follows what.
#
# As for [dropout](01_dropout.py#From-bits-to-a-mask), we must count instructions as well as bytes. The
# [next chapter](15_causal_conv_backward.py) adds the backward pass.

# %%
import math
import re
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP16, FP32
from fla_book.lab.gradients import poisoned_allocations
from fla_book.lab.offline import compile_for
from fla_book.ops.common.memory import load, load_operand, slot_and_channels
from fla_book.ops.common.numerics import quick_exp
from fla_book.ops.common.pools import Pool, clear_rows, pool_row
from fla_book.ops.common.varlen import (
    clear_tail,
    count_sequences,
    count_slots,
    each_sequence,
    find_chunk,
    sequence_bounds,
)
from fla_book.ops.layers.token_shift import bounds_with_slots, token_shift
from fla_book.runtime import (
    accumulator,
    accumulator_dtype,
    all_contiguous,
    allocate,
    cdiv,
    check_bounds,
    contiguous,
    is_traced,
    jit,
    next_power_of_2,
    operator,
    recorded_launches,
)

# %% [markdown]
# ## The problem
#
# A sequence has $L$ tokens, each a row $x_t$ of $D$ features. The convolution has a *width* $W$, and $W$ rows of
# weights $w_j$, called its *taps*. With a bias $b$,
#
# $$
# z_t = b + \sum_{j=0}^{W-1} w_j\, x_{t - (W-1) + j}, \qquad y_t = z_t\, \sigma(z_t) .
# $$
#
# It is *causal*, since $z_t$ sees no later token, and *depthwise*, since the products are elementwise and features
# never mix. The $W$ rows that $z_t$ sees are its *window*. The last tap meets the token itself. The activation
# $z\, \sigma(z)$, where $\sigma$ is the sigmoid, is called SiLU or swish. It is optional, and so is a residual, which
# is added to $y$ at the end.
#
# The first windows reach back before the sequence. So, as for [token shift](10_token_shift.py#The-problem), we put a
# *state* in front of it: the $W$ rows $x_{-W}, \dots, x_{-1}$, which are zero at the start of a text. Call all $W + L$
# rows the *extended sequence*. Its last $W$ rows are the final state, for the next call, even if $L < W$.

# %% tags=["figure"]
lab.draw_boxes(
    "Packed sequences of four tokens and one, each behind a state of three; their sums, and their final states",
    {
        "With W = 3: sequences of 4 tokens and of 1, each behind its state": [
            *(lab.Boxes([0, 0, 0]), lab.Boxes([1, 2, 3, 4], 0), lab.GAP),
            *(lab.Boxes([5, 6, 7]), lab.Boxes([8], 2)),
        ],
        "With the taps 100, 10 and 1, the digits of z spell out its window": [
            *(lab.Boxes([""] * 3), lab.Boxes([1, 12, 123, 234], 0), lab.GAP),
            *(lab.Boxes([""] * 3), lab.Boxes([678], 2)),
        ],
        "The final state is each group's last three boxes": [
            *(lab.Boxes([""] * 4), lab.Boxes([2, 3, 4], 0), lab.GAP),
            *(lab.Boxes([""]), lab.Boxes([6, 7, 8], 2)),
        ],
    },
)

# %% [markdown]
# No window reaches the state's oldest row, the 5 in the picture, so $W - 1$ rows would do. We keep $W$, as fla does, so
# that states can pass between the two libraries. For the same reason the features come first: the weight is `[D, W]`,
# and the states are `[N, D, W]`.
#
# ## Reference
#
# Each tap multiplies a slice of the extended sequence. [`each_sequence`](../2_linear_attention/03_states.py) takes
# packed sequences one by one.


# %% tags=["api"] module="layers.causal_conv"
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


# %% [markdown]
# With no state it is PyTorch's `conv1d`, padded on the left. With the taps 1 and −1 it is RWKV's
# [token shift](10_token_shift.py).

# %%
x, weight = lab.randn(2, 9, 5, dtype=torch.float64), lab.randn(5, 4, dtype=torch.float64)
by_torch = torch.nn.functional.conv1d(x.mT, weight[:, None], padding=3, groups=5)[..., :9].mT
lab.assert_close(causal_conv1d_ref(x, weight)[0], by_torch)
lab.assert_close(causal_conv1d_ref(x, x.new_tensor([1, -1]).expand(5, 2))[0], token_shift(x))

# %% [markdown]
# ## The cost
#
# The forward reads $x$ and writes $y$, so its floor is two passes. In 16 bits that is only four bytes for each element.
# How much work can the GPU do in the time that those take to move? Each SM of an H100 starts at most four instructions
# in a cycle, each for a warp of 32 threads, and there are 132 SMs. Their clock peaks at 1.98 GHz, and we
# allow for its falling to 1.75 under load.

# %%
bytes_per_second = lab.recorded("shift_speed").machine.bytes_per_second
instructions_per_second = 132 * 4 * 32 * 1.75e9
print(f"The floor for 32,768 tokens of 8,192 features: {32768 * 8192 * 4 / bytes_per_second * 1e3:.2f} ms")
print(f"In that time, at most {4 / bytes_per_second * instructions_per_second:.0f} instructions for each element")

# %% [markdown]
# That is the whole budget, for loads, conversions, addresses and masks as well as the formula. And no kernel starts an
# instruction in every cycle, so we want to stay well below it.
#
# ## A first kernel
#
# Let us load the tile $W$ times, each one row later than the last. This kernel takes one sequence, with no state, whose
# sizes are multiples of the tile's.


# %% tags=["checks"] module="layers.causal_conv"
@jit
def shifted_tiles_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    y_ptr: tl.tensor,
    D: tl.constexpr,
    W: tl.constexpr,
    BT: tl.constexpr,
    BD: tl.constexpr,
) -> None:
    d = tl.program_id(0) * BD + tl.arange(0, BD)[None, :]
    t = tl.program_id(1).to(tl.int64) * BT + tl.arange(0, BT)[:, None]
    z = tl.zeros([BT, BD], tl.float32)
    for j in tl.static_range(W):
        s = t - (W - 1) + j
        x = tl.load(x_ptr + s * D + d, mask=s >= 0, other=0)
        z += tl.load(weight_ptr + d * W + j).to(tl.float32) * x.to(tl.float32)
    tl.store(y_ptr + t * D + d, z * tl.sigmoid(z))


def by_shifted_tiles(x: Tensor, weight: Tensor, **_: Any) -> tuple[Tensor, None]:
    (_B, T, D), y = x.shape, torch.empty_like(x)
    shifted_tiles_kernel[D // 128, T // 32](x, weight, y, D, weight.shape[1], 32, 128)
    return y, None


# %%
x, weight = lab.randn(1, 64, 128), lab.randn(128, 4)
lab.assert_close(by_shifted_tiles(x, weight)[0], causal_conv1d_ref(x, weight, activation="silu")[0])

# %% [markdown]
# The repeated loads come from the caches, so HBM still sees two passes. But each element is addressed, loaded and
# converted to `float32` four times, which we will find takes most of the budget. The forward can just afford that, and
# the backward cannot. One row of $dx$ depends on $W$ values of $z$, so it would repeat all of this, sigmoid included,
# $W$ times over.
#
# ## The kernel that ships
#
# ### A window in registers
#
# Triton cannot slide a tile by one row, but it can slide a *tuple* of rows. A program walks down a *strip* of `BD`
# columns of one chunk, and holds the window as $W$ separate rows. For each token, it drops the oldest and appends the
# new one:
#
# ```python
# window = window[1:] + (row,)
# ```
#
# A tuple exists only at compile time, so this line moves no data. It changes which registers the names stand for. Each
# thread keeps to its own few features, so threads never talk to each other, and each element is loaded and converted
# once. The taps are a tuple too, and stay in registers for the whole chunk.


# %% tags=["ops"] module="layers.causal_conv"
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


# %% [markdown]
# Before its first token, a program fills the window with the rows before its chunk. These are its *halo*, and they are
# the only rows that are read twice. They may lie in $x$, in the state, or some in each, so one function reads any row
# of the extended sequence. It never touches a row of $x$ before `first`, which belongs to another sequence and might
# hold NaN.


# %% tags=["ops"] module="layers.causal_conv"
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


# %% [markdown]
# ### Keeping HBM busy
#
# To keep enough bytes in flight, each step of the loop requests `BT` rows before it uses any. We must write the loads
# first ourselves. The compiler may not move one above a store, since for all it knows the two overlap.
# [`load_operand`](../2_linear_attention/07_linear_attention_backward.py) is `load` without the conversion.


# %% tags=["ops"] module="layers.causal_conv"
@jit
def load_row_tuple(
    ptr: tl.tensor, stride: tl.tensor, t: tl.tensor, count: tl.tensor, d: tl.tensor, D: tl.constexpr, BT: tl.constexpr
) -> tl.tuple:
    """BT rows from t on, in their own dtype. Those after the first `count` are zeros."""
    rows: tl.tuple = ()
    for i in tl.static_range(BT):
        rows += (load_operand(ptr + t * stride + d, i * stride, (d < D) & (i < count)),)
    return rows


# %% [markdown]
# ### A cheaper sigmoid
#
# `tl.sigmoid` computes $1 / (1 + e^{-z})$, and both its exponential and its division spend instructions on guarding
# against extreme numbers. [`quick_exp`](../4_dplr/04_dplr_tiles.py) is an exponential without the guards. Triton
# offers no bare reciprocal, but `tl.rsqrt`, which is $1 / \sqrt{u}$, is a single instruction, and we can square it. If
# the exponential overflows, the root is zero, which is the right answer.


# %% tags=["ops"] module="layers.causal_conv"
@jit
def quick_sigmoid(z: tl.tensor) -> tl.tensor:
    root = tl.rsqrt(1 + quick_exp(-z))
    return root * root


# %% [markdown]
# ### Reading a slice in place
#
# A model often makes $x$ as [a slice](../2_linear_attention/11_windows.py#The-problem) of the columns of one wide
# matmul. To copy it would double our two passes. So the kernel takes the `stride` from one token to the next.
#
# A thread can load several features at once only if the compiler knows that every row's address is aligned. The
# host finds `ALIGN`, the largest of 1, 2, 4 and 8 that divides the stride. Then `stride // ALIGN * ALIGN` changes
# nothing, except that the compiler can now see the factor.


# %% tags=["ops"] module="layers.causal_conv"
def as_rows(x: Tensor) -> Tensor:
    """`[B, T, D]` as `[B · T, D]`. It is a view if the tokens are evenly spaced, and each one is contiguous."""
    rows = x.flatten(0, 1)
    return rows if rows.stride(1) == 1 else rows.contiguous()


def alignment(*matrices: Tensor) -> int:
    return math.gcd(8, *(rows.stride(0) for rows in matrices))


# %% [markdown]
# ### The kernel
#
# Even an empty sequence has a chunk 0, whose program also writes the final state. It reads the last $W$ rows of the
# extended sequence as one tile, with the features down its side, which is how the state is stored. So *decoding*,
# which brings one token a call, needs no other kernel. No other program reads the state, so it can also be overwritten,
# as a row of [a server's pool](../2_linear_attention/10_gla_operators.py#Where-the-states-are). Take `pool` to be
# `None` for now.


# %% tags=["ops"] module="layers.causal_conv"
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


# %% [markdown]
# ### Launching
#
# These tiles were tuned on an H100. A program has four warps, and each thread keeps to four features, or to fewer if a
# wide window would crowd its registers. Eight would make 16-byte loads in 16 bits, but measured no faster. The loop is
# [software pipelined](../1_triton/04_local_cumsum.py) as well, in three stages. Triton pipelines a loop only if each
# step makes all its carried values anew, so a step must be long enough to replace the whole window.
#
# One might expect long chunks to win, since they have fewer halos. But chunks of 16 tokens measured 6% faster than
# chunks of 64. The halos cost next to nothing then, most likely because the neighbouring program reads the same rows at
# about the same time, so that they come from the L2 cache. Token shift's [`bounds_with_slots`](10_token_shift.py) gives
# even a batch of no tokens its chunks.


# %% tags=["ops"] module="layers.causal_conv"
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


# %% [markdown]
# The public function must wait for the backward pass. Until then, a stand-in gives the operator the reference's
# arguments.


# %% fold="The stand-in" tags=["checks"] module="layers.causal_conv"
def conv_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    activation: str | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    options = ConvOptions(silu=activation is not None, keep_final=output_final_state)
    y, final = convolve(x, weight, bias, residual, initial_state, cu_seqlens, options)
    return y, final if output_final_state else None


# %% [markdown]
# ### Counting the instructions
#
# Let us [compile both kernels](../1_triton/08_debugging.py#Compiling-without-a-GPU) for an H100, and read their machine
# code, which is called SASS. A loop there runs from a label to a branch back to it, `BRA`. Each element takes exactly
# one exponential, `MUFU.EX2`, so those tell us how many elements the instructions serve.


# %%
def instructions_per_element(launch):
    sass = compile_for(launch, "sm90").asm["sass"]
    loops = [body for _, body in re.findall(r"^(LBB\d+):$(.*?)BRA \1;", sass, re.DOTALL | re.MULTILINE)]
    code = next(each for each in [*loops, sass] if "MUFU.EX2" in each)  # the first kernel has no loop
    return code.count(";") / code.count("MUFU.EX2")


x, weight = (torch.empty(shape, dtype=BF16, device="meta") for shape in [(1, 32768, 8192), (8192, 4)])
with recorded_launches() as launches:
    by_shifted_tiles(x, weight)
    conv_forward(x, weight, activation="silu")
for launch in launches:
    print(f"{launch.kernel.__name__}: {instructions_per_element(launch):.0f} instructions for each element")

# %% [markdown]
# About two fifths of the instructions have gone. Of those that are left, four are the taps' multiply-adds, six are the
# activation, and two convert to and from 16 bits. The rest run the loop.
#
# ## Checks
#
# Each set of optional tensors compiles to a kernel of its own, so a case says which of them it `has`. With `beside`,
# $x$ is a slice of a tensor with that many more columns, which hold NaN. The cases have sequences that are empty,
# shorter than the width and longer than a chunk, and one has a tail.


# %% tags=["checks"] module="layers.causal_conv"
def as_slice(x: Tensor, beside: int) -> Tensor:
    return torch.nn.functional.pad(x, (0, beside), value=torch.nan)[..., : x.shape[-1]]


def conv_inputs(
    shape: tuple[int, int, int],
    W: int = 4,
    dtype: torch.dtype = FP32,
    lengths: list[int] | None = None,
    has: str = "bias residual initial_state",
    beside: int = 0,
    **options: Any,
) -> dict[str, Any]:
    x, cu_seqlens = lab.sequences(shape, dtype, lengths)
    N, D = count_sequences(x, cu_seqlens), shape[2]
    shapes: dict[str, Any] = {"weight": (D, W), "bias": (D,), "residual": shape, "initial_state": (N, D, W)}
    tensors = {name: lab.randn(*shapes[name], dtype=dtype) / 2 for name in ["weight", *has.split()]}
    defaults = {"activation": "silu", "output_final_state": "initial_state" in has}
    return {"x": as_slice(x, beside), **tensors, "cu_seqlens": cu_seqlens} | defaults | options


def assert_conv_outputs_match(function: Any, inputs: dict[str, Any]) -> None:
    with poisoned_allocations():
        actual = lab.evaluate(function, inputs, None)
    for name, exact in lab.evaluate_exactly(causal_conv1d_ref, inputs, None).items():
        lab.assert_close(actual[name], exact, dtype=inputs["x"].dtype, name=name)


CONV_CASES = [
    lab.case(shape=(2, 37, 20)),
    lab.case(shape=(2, 0, 5)),
    lab.case(shape=(17, 1, 520), dtype=BF16, has="initial_state"),
    lab.case(shape=(1, 45, 24), lengths=[0, 1, 2, 3, 0, 4, 33, 0], beside=3),
    lab.case(shape=(1, 33, 16), W=3, dtype=FP16, lengths=[16, 17], has="", output_final_state=True),
    lab.case(shape=(1, 19, 7), W=1, lengths=[18, 0, 1]),
    lab.case(shape=(1, 19, 7), W=2, has="bias", activation=None),
    lab.case(shape=(1, 24, 7), W=7, lengths=[5, 19]),
    lab.full_size(shape=(1, 16384, 8192), dtype=BF16, has=""),
    lab.full_size(shape=(1, 16384, 4096), dtype=BF16, lengths=lab.mixed_lengths(16384), has="bias", beside=4120),
    lab.full_size(shape=(1, 44850, 768), dtype=FP16, lengths=range(300)),
    lab.full_size(shape=(256, 1, 8192), dtype=BF16, has="initial_state"),
    lab.full_size(shape=(3, 4099, 1001), W=3),
    lab.full_size(shape=(2, 65540, 40), W=2, dtype=BF16, activation=None),
    lab.full_size(shape=(2, 4099, 256), W=1, dtype=BF16),
    lab.full_size(shape=(2, 4099, 2048), W=8, dtype=BF16),
    lab.full_size(shape=(2, 4099, 2048), W=5),
]


@lab.check(*CONV_CASES)
def conv_forward_matches_reference(**case: Any) -> None:
    assert_conv_outputs_match(conv_forward, conv_inputs(**case))


# %% [markdown]
# Our sigmoid has dropped some guards, so we try it far from zero, on both sides of where its exponential overflows.
# Each number is a row of its own, and so is judged alone.


# %% tags=["checks"] module="layers.causal_conv"
@lab.check()
def conv_saturates() -> None:
    z = torch.tensor([[[-1e30, -1000, -89, -88, -30, -1e-30, 0, 17, 89, 1e30]]], device=lab.DEVICE)
    y, _ = conv_forward(z, torch.ones_like(z[0].T), activation="silu")
    torch.testing.assert_close(y, torch.nn.functional.silu(z), rtol=1e-5, atol=1e-35)


# %%
lab.run(conv_forward_matches_reference, conv_saturates)

# %% [markdown]
# A tempting way to make the final state is to take the last $W$ tokens, and pad with zeros if there are too few. That
# is right for every long prompt, and for every first call. It fails when a short piece follows a state, which is
# exactly what decoding does.


# %%
def forgets_the_state(x, weight, **others):
    y, _ = causal_conv1d_ref(x, weight, **others)
    W = weight.shape[1]
    return y, torch.nn.functional.pad(x.mT, (W, 0))[..., -W:]


assert_conv_outputs_match(forgets_the_state, conv_inputs((2, 4, 8)))
with lab.rejected():
    assert_conv_outputs_match(forgets_the_state, conv_inputs((2, 3, 8)))

# %% [markdown]
# ## Performance
#
# The queries, keys and values of a Gated DeltaNet layer can go through as one tensor. With 16 heads of keys and 32 of
# values, each 128 wide, that has 8,192 features. PyTorch's entry is its `conv1d`, followed by SiLU.


# %% tags=["checks"] module="layers.causal_conv"
def by_torch_conv1d(x: Tensor, weight: Tensor, **_: Any) -> tuple[Tensor, None]:
    T, (D, W) = x.shape[1], weight.shape
    z = torch.nn.functional.conv1d(x.mT, weight[:, None], padding=W - 1, groups=D)
    return torch.nn.functional.silu(z[..., :T]).mT, None


def conv_peers() -> dict[str, Any]:
    return lab.installed_peer("fla.modules.causal_conv1d", "causal_conv1d") | lab.torch_peers(by_torch_conv1d)


CONV_SIZES = [512, 2048, 8192, 32768, 131072]


@lab.benchmark("Short convolution with SiLU, forward, 1 × T × 8192, width 4", sizes=CONV_SIZES)
def conv_forward_speed(T: int = 32768) -> lab.Workload:
    inputs = conv_inputs((1, T, 8192), dtype=BF16, has="")
    return lab.Workload(
        conv_forward,
        causal_conv1d_ref,
        inputs,
        least_bytes=2 * inputs["x"].nbytes,
        peers=conv_peers(),
        alternatives={"shifted tiles": by_shifted_tiles},
    )


# %%
lab.show(conv_forward_speed)

# %% [markdown]
# At 32,768 tokens we take 0.37 ms, which is within 5% of the floor, and a little ahead of fla. The first kernel takes
# about 0.43, though it handles neither bounds nor a state. Both move the same bytes through HBM. On the left, fla's
# time is the host's.
#
# ## Takeaways
#
# - In 16 bits, a pass over memory pays for only about twenty instructions an element. Count them in the machine code.
# - A tuple of rows is a window that slides for free, since it exists only at compile time.
# - Write a step's loads before its stores, or it waits for each row.
#
# ## Exercises
#
# **1.** Write one step of decoding, with no activation and no loop. `x` and `y` are `[N, D]`, `weight` is `[D, W]`, and
# both states are `[N, D, W]`, where $W$ is a power of two. The grid is `(N, cdiv(D, BD))`.


# %%
# The checker of exercise 1. Run it before the cell below.
@lab.exercise(hint="The new state is this token's window. Load the old one from addresses one column later.")
def decoding_step(kernel):
    x, weight, state = lab.randn(3, 20), lab.randn(20, 4), lab.randn(3, 20, 4)
    y, final = lab.unwritten(3, 20), lab.unwritten(3, 20, 4)
    kernel[3, 2](x, weight, state, y, final, 20, W=4, BD=16)
    expected = causal_conv1d_ref(x[:, None], weight, initial_state=state, output_final_state=True)
    lab.assert_close(final, expected[1], name="final")
    lab.assert_close(y, expected[0][:, 0], name="y")


# %% tags=["exercise"]
@jit
def my_step_kernel(x_ptr, weight_ptr, state_ptr, y_ptr, final_ptr, D, W: tl.constexpr, BD: tl.constexpr):
    n, j = tl.program_id(0), tl.arange(0, W)[None, :]
    d = tl.program_id(1) * BD + tl.arange(0, BD)[:, None]
    # Build the window as one [BD, W] tile. Store it, and y.


decoding_step.attempt(my_step_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# On an H100, with 256 sequences of 8,192 features, a kernel like this takes 20 µs, and the shipped one 33. That reads
# the state and the taps a column at a time, so its loads do not coalesce. For one sequence, both take under 6 µs.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 1, in code
@jit
def step_kernel(x_ptr, weight_ptr, state_ptr, y_ptr, final_ptr, D, W: tl.constexpr, BD: tl.constexpr):
    n, d, j = tl.program_id(0), tl.program_id(1) * BD + tl.arange(0, BD)[:, None], tl.arange(0, W)[None, :]
    at, x = (n * D + d) * W + j, load(x_ptr, n * D + d, d < D, tl.float32)
    window = tl.where(j < W - 1, load(state_ptr, at + 1, (d < D) & (j < W - 1), tl.float32), x)
    y = tl.sum(window * load(weight_ptr, d * W + j, d < D, tl.float32), axis=1, keep_dims=True)
    tl.store(final_ptr + at, window, mask=d < D)
    tl.store(y_ptr + n * D + d, y, mask=d < D)


decoding_step.verify(step_kernel)

# %% [markdown]
# ## Sources
#
# - A depthwise convolution after the queries, keys and values is from So and others, *Primer: Searching for Efficient
#   Transformers for Language Modeling* ([code](https://github.com/google-research/google-research/tree/master/primer)).
#   Songlin Yang's [DeltaNet Explained, part III](https://sustcsonglin.github.io/blog/2024/deltanet-3) describes it in
#   DeltaNet.
# - The [code](https://github.com/HazyResearch/H3) of Dao, Fu and others, *Hungry Hungry Hippos* (H3), shifts the keys
#   with a convolution. The [code](https://github.com/state-spaces/mamba) of Gu and Dao's *Mamba* has our width of four
#   and SiLU, and calls the CUDA kernel [causal-conv1d](https://github.com/Dao-AILab/causal-conv1d).
# - The arguments and the layout of the state are those of `fla/modules/causal_conv1d` in
#   [fla](https://github.com/fla-org/flash-linear-attention).
