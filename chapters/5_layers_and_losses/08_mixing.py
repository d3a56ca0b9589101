# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # The RWKV-7 block, and its six mixes
#
# **Needs:** [Cumulative sums within chunks](../1_triton/04_local_cumsum.py); [Normalisation](02_normalisation.py).
#
# The norms and losses suit any model. This chapter and the next five serve one, RWKV-7, whose recurrence has
# [a part of its own](../4_dplr/01_dplr_recurrent.py). This chapter draws the map of the block around that recurrence,
# so that each kernel to come has a place and a reason. Then it writes the first of them, which does almost no
# arithmetic, and so is a clear case of speed won by counting bytes.

# %%
import functools
import math
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP16, FP32
from fla_book.ops.common.memory import load, slot_and_channels, store_if_wanted
from fla_book.ops.common.reductions import count_programs, store_partial, sum_partials
from fla_book.runtime import (
    Call,
    accumulator,
    accumulator_dtype,
    all_contiguous,
    allocate,
    cdiv,
    contiguous,
    is_traced,
    jit,
    next_power_of_2,
    operator,
    require_shape,
    require_tensor,
    unless_empty,
)

# %% [markdown]
# ## The block
#
# An RWKV-7 model is a stack of identical blocks. Like a transformer's, each has two halves, which read the normalised
# [residual](03_add_norm_forward.py) and add their result to it. *Time mixing* stands where attention would, and carries
# information along the sequence. *Channel mixing* is the feed-forward layer. In the picture, the coloured steps are our
# kernels. We have `l2norm` and the recurrence, and this chapter and the next three write the rest. The plain steps are
# matmuls, which PyTorch already does well, and norms.

# %% tags=["figure"]
lab.draw_flow(
    "An RWKV-7 block: token shift, six mixes, linear maps, the two keys, recurrence, gate, and channel mixing",
    [
        [lab.Step("layer norm", 0, 12, inputs={6: "the residual"})],
        [lab.Step("token_shift", 6, 12, 2, {9: "x"})],
        [lab.Step("fused_addcmul_rwkv7", 0, 12, 0, {3: "x", 9: "δ"})],
        [lab.Step("six linear maps, one for each mix", 0, 12, inputs=dict.fromkeys([1, 3, 5, 7, 9, 11], ""))],
        [lab.Step("l2norm", 2.1, 4, 1, {3: "k"}), lab.Step("fused_k_rwkv7", 4.3, 7.7, 1, {5: "k", 7: "α"})],
        [lab.Step("the recurrence", 0, 10.5, 3, {0.4: "r", 1.4: "w", 3: "κ", 6: "k", 8.3: "α", 9.6: "v"})],
        [lab.Step("a norm for each head", 0, 10.5, inputs={6: ""})],
        [lab.Step("gate_output_correction, which also reads r, k and v", 0, 12, 1, {6: "o", 11.2: "g"})],
        [lab.Step("linear map, add to the residual, layer norm", 0, 12, inputs={6: ""})],
        [lab.Step("channel_mixing_rwkv7", 0, 12, 4, {6: ""})],
        [lab.Step("add to the residual", 0, 12, inputs={6: ""})],
    ],
)

# %% [markdown]
# At the centre is the recurrence, and here is all that we need of it. A token writes its value $v$ into a state under
# its key $k$, and reads with its query $r$. The state fades by the decay $w$, and is erased in the direction $\kappa$
# at the rate $\alpha$. What is read, $o$, is then multiplied by an *output gate* $g$.
#
# The steps above the recurrence make these vectors. They start from the normalised token $x$, and from $\delta$, which
# is the previous token minus this one. Six linear maps give $r$, $w$, $k$, $v$, $\alpha$ and $g$, and $\kappa$ is made
# from $k$. The maps for $w$, $\alpha$ and $g$ are cheap, as each is a product of two thin matrices.
#
# We take the new kernels in the order of how far back they look.
#
# | Kernel | Looks at | Its job |
# |---|---|---|
# | The six mixes, below | One token | Give each linear map its own blend of $x$ and $\delta$ |
# | [Keys and gates](09_keys_and_gates.py) | One token | Shape the key on the way in, and the output on the way out |
# | [Token shift](10_token_shift.py) | Two tokens | Find $\delta$ |
# | [Channel mixing](11_channel_mixing.py) | Two tokens | The feed-forward layer |
#
# ## The problem
#
# It often helps to make a vector from the token before. If the key describes the previous word and the value this one,
# the memory learns what follows what. RWKV-7 lets every feature choose, with a learned *mix* $\mu$, how much to take
# from each of the two. With $\delta_t = x_{t-1} - x_t$,
#
# $$
# y_t = x_t + \mu\, \delta_t .
# $$
#
# Here $x_t$, $\delta_t$ and $\mu$ are rows of $D$ features, multiplied elementwise. A feature whose $\mu$ is 0 sees
# this token, and one whose $\mu$ is 1 sees the one before. Each of the six linear maps has its own mix $\mu^{(j)}$, so
# there are six outputs $y^{(j)}$ from the same two inputs.
#
# PyTorch calls this formula `addcmul`, hence the operator's name. In its arguments, $x$ is `hidden_states`, and each
# mix is named after the vector that it leads to: `xr` for $r$, `xa` for $\alpha$, and so on. The gate's mix, `xg`, is
# optional. Where fla has its own name for a reference, as here, we keep it.


# %% tags=["api"] module="rwkv7.mixing"
def torch_addcmul_rwkv7(
    hidden_states: Tensor,
    delta: Tensor,
    xr: Tensor,
    xw: Tensor,
    xk: Tensor,
    xv: Tensor,
    xa: Tensor,
    xg: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    """`fused_addcmul_rwkv7` in plain PyTorch."""
    x, mixes = hidden_states, (xr, xw, xk, xv, xa, xg)
    return tuple(None if mu is None else torch.addcmul(x, delta, mu.flatten()).to(x.dtype) for mu in mixes)


# %% [markdown]
# ## The backward pass
#
# A value that is used in several places gets the sum of their gradients. Both $x$ and $\delta$ are used by all six
# outputs, and each $\mu^{(j)}$ is used by all the tokens:
#
# $$
# \begin{aligned}
# dx_t &= \sum_j dy^{(j)}_t, \\
# d\delta_t &= \sum_j \mu^{(j)}\, dy^{(j)}_t, \\
# d\mu^{(j)} &= \sum_t \delta_t\, dy^{(j)}_t .
# \end{aligned}
# $$

# %%
x, delta, mu = (lab.randn(*shape, dtype=torch.float64).requires_grad_() for shape in [(5, 8), (5, 8), (6, 1, 8)])
dy = lab.randn(6, 5, 8, dtype=torch.float64)
dx, ddelta, dmu = torch.autograd.grad(torch_addcmul_rwkv7(x, delta, *mu), (x, delta, mu), list(dy))

lab.assert_close(dx, dy.sum(0))
lab.assert_close(ddelta, (mu * dy).sum(0))
lab.assert_close(dmu, (delta * dy).sum(1, keepdim=True))

# %% [markdown]
# ## The cost
#
# There are two flops for each element of output, so only the passes matter. The mixes are a single row each, and count
# for nothing. Let us count three ways of doing the job.
#
# **One output at a time.** Forward, each reads $x$ and $\delta$ and writes $y$: 18 passes. Backward, each needs at
# least three, to read $dy$ and $\delta$ and write its share of $d\delta$. Then autograd adds up the six shares of $dx$
# and of $d\delta$, in ten additions of three passes each. That is 18 + 30 = 48 passes backward.
#
# **Fused, with the mixes' gradients apart.** The forward reads two tensors and writes six. One backward kernel reads
# the six $dy$, and writes $dx$ and $d\delta$. It is tempting to leave $d\mu$ to a second kernel, because that sum runs
# the other way, over the tokens. But the second kernel must read $\delta$ and all six $dy$ again: 15 passes backward.
#
# **Fused throughout.** While a tile of $dy$ is in registers, multiply it by $\delta$ too. The backward reads seven
# tensors and writes two. Nothing is touched twice, so this is the floor. For 16 × 4,096 tokens of 1,024 features:

# %%
one_pass = 16 * 4096 * 1024 * 2 / lab.recorded("mix_speed").machine.bytes_per_second * 1e3
for way, passes in {"One at a time": 18 + 48, "Gradients apart": 8 + 15, "Fused throughout": 8 + 9}.items():
    print(f"{way}: {passes} passes, {passes * one_pass:.2f} ms")

# %% [markdown]
# ## The kernels
#
# We see all the tokens of a batch as the $T$ rows of one matrix. No step here sums along a row, so a tile need not span
# one, as the norm's had to. We cut the columns into *strips*, each `BD` wide, and a tile is `BT` rows of one strip.
# [The local sum's](../1_triton/04_local_cumsum.py) `slot_and_channels` takes a program's id apart, here into the number
# of its tile and the columns of its strip.
#
# There are `J` mixes, five or six. Their pointers come as tuples, for `tl.static_range` to index.


# %% tags=["ops"] module="rwkv7.mixing"
@jit(do_not_specialize=["T"])
def mix_kernel(
    x_ptr: tl.tensor,
    delta_ptr: tl.tensor,
    mu_ptrs: tl.tuple,
    y_ptrs: tl.tuple,
    T: tl.int64,
    D: tl.constexpr,
    J: tl.constexpr,
    BT: tl.constexpr,
    BD: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    tile, columns = slot_and_channels(D, BD)
    t, d = tile * BT + tl.arange(0, BT)[:, None], columns[None, :]
    at, inside = t * D + d, (t < T) & (d < D)
    x, delta = load(x_ptr, at, inside, ACC), load(delta_ptr, at, inside, ACC)
    for j in tl.static_range(J):
        tl.store(y_ptrs[j] + at, x + load(mu_ptrs[j], d, d < D, ACC) * delta, mask=inside)


# %% [markdown]
# The backward sums $d\mu$ in the [two stages](02_normalisation.py#The-gradient-of-a-parameter) that we used for the
# norm's weight. Each strip gets $P$ programs, which take turns at its tiles, and keep their partial sums in registers.
# So the grid has two axes: a program's turn, and its strip. There are far fewer strips than the 65,535 that a second
# axis allows.

# %% tags=["figure"]
lab.draw_boxes(
    "Two strips of columns; in each, two programs take turns at the tiles and keep a partial sum",
    {
        heading: [lab.Boxes([f"{label} ({turn}, {strip})"], 2 * strip + turn, width=4) for strip in range(2)]
        for heading, label, turn in [
            ("Tokens run down, and features across. With P = 2 and two strips:", "program", 0),
            (" ", "program", 1),
            ("  ", "program", 0),
            ("   ", "program", 1),
            ("The P rows of partial sums", "from", 0),
            ("    ", "from", 1),
        ]
    },
)

# %% [markdown]
# There are `J` partial sums to keep, so they form a tuple too. A tuple cannot be changed, so each turn of the loop
# builds a new one. At the end they are stored side by side, as one row of `J * D` numbers, so that a single launch of
# `sum_partials` finishes them all. A padding column would land among the next mix's numbers, so the `tl.where` moves it
# past the end of the row, where `store_partial` masks it. An output that was never used has no `dy`, and is skipped.


# %% tags=["ops"] module="rwkv7.mixing"
@jit(do_not_specialize=["T"])
def mix_backward_kernel(
    delta_ptr: tl.tensor,
    mu_ptrs: tl.tuple,
    dy_ptrs: tl.tuple,
    dx_ptr: tl.tensor,
    ddelta_ptr: tl.tensor,
    dmu_ptr: tl.tensor,
    T: tl.int64,
    D: tl.constexpr,
    J: tl.constexpr,
    BT: tl.constexpr,
    BD: tl.constexpr,
    STAGES: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    d = tl.program_id(1).to(tl.int64) * BD + tl.arange(0, BD)[None, :]
    mu: tl.tuple = ()
    dmu: tl.tuple = ()
    for j in tl.static_range(J):
        mu, dmu = mu + (load(mu_ptrs[j], d, d < D, ACC),), dmu + (tl.zeros([BT, BD], ACC),)
    for start in tl.range(tl.program_id(0).to(tl.int64) * BT, T, tl.num_programs(0) * BT, num_stages=STAGES):
        t = start + tl.arange(0, BT)[:, None]
        at, inside = t * D + d, (t < T) & (d < D)
        delta = 0 if delta_ptr is None else load(delta_ptr, at, inside, ACC)
        dx, ddelta = tl.zeros([BT, BD], ACC), tl.zeros([BT, BD], ACC)
        updated: tl.tuple = ()
        for j in tl.static_range(J):
            if dy_ptrs[j] is None:
                updated += (dmu[j],)
            else:
                dy = load(dy_ptrs[j], at, inside, ACC)
                dx += dy
                ddelta += mu[j] * dy
                updated += (dmu[j] + delta * dy,)
        dmu = updated
        store_if_wanted(dx_ptr, at, dx, inside)
        store_if_wanted(ddelta_ptr, at, ddelta, inside)
    for j in tl.static_range(J):
        store_partial(dmu_ptr, dmu[j], tl.where(d < D, j * D + d, J * D), J * D)


# %% [markdown]
# ### Launching
#
# The next chapters have more kernels of this shape, so we give the host's side a few shared parts. A tile holds 1,024
# elements, which is one 16-byte load for each of 128 threads. It is as wide as a row, up to that limit, so that the
# loads coalesce. The backward's loop is [software pipelined](../1_triton/04_local_cumsum.py), in three stages, or fewer
# if a wide dtype would take too much shared memory. Three such programs fit in an SM's registers, and keep HBM busy.


# %% tags=["ops"] module="common.strips"
TILE = 1024


def strip_tile(D: int, elements: int = TILE) -> tuple[int, int]:
    BD = min(next_power_of_2(D), TILE)
    return elements // BD, BD


def strip_grid(x: Tensor, tiles: int, strips: int, per_sm: int = 3) -> tuple[int, int]:
    """P programs for each strip: as many in all as the GPU holds at once."""
    return max(count_programs(x, tiles * strips, per_sm) // max(strips, 1), 1), strips


def stages_for(*tensors: Tensor) -> int:
    return 1 + 4 // max(each.itemsize for each in tensors)


def allocate_partials(total: Tensor, P: int) -> Tensor:
    return total.new_empty(P, total.numel(), dtype=accumulator_dtype(total.dtype))


# %% [markdown]
# No gradient mentions $x$, and only $d\mu$ mentions $\delta$, so if the mixes are *frozen*, which means not being
# trained, neither tensor is saved. Like [the fused norm's](04_dropout_add_norm.py#Joining-PyTorch), this backward is
# told the dtype of each gradient, or `None` if that one is not wanted. The gradients are always new tensors. Writing
# $dx$ over $x$ would save memory, but would corrupt the gradient of any earlier step that had saved its own output. The
# mixes' gradients come back as the rows of one matrix.


# %% tags=["ops"] module="rwkv7.mixing"
MIXES = "xr", "xw", "xk", "xv", "xa", "xg"


@operator
def mix(
    x: Tensor, delta: Tensor, xr: Tensor, xw: Tensor, xk: Tensor, xv: Tensor, xa: Tensor, xg: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    mu = all_contiguous((xr, xw, xk, xv, xa, xg))
    r, w, k, v, a, g = y = tuple(allocate(x, x.shape, None if each is None else x.dtype) for each in mu)
    if not is_traced(x):
        T, D, J = math.prod(x.shape[:-1]), x.shape[-1], 5 if xg is None else 6
        BT, BD = strip_tile(D)
        pointers = x.contiguous(), delta.contiguous(), mu, y
        mix_kernel[(cdiv(T, BT) * cdiv(D, BD),)](*pointers, T, D, J, BT, BD, accumulator(x.dtype))
    return r, w, k, v, a, g


class MixDtypes(NamedTuple):
    dx: torch.dtype | None
    ddelta: torch.dtype | None
    dmu: torch.dtype | None


@operator
def mix_backward(
    delta: Tensor | None,
    xr: Tensor,
    xw: Tensor,
    xk: Tensor,
    xv: Tensor,
    xa: Tensor,
    xg: Tensor | None,
    dr: Tensor | None,
    dw: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    da: Tensor | None,
    dg: Tensor | None,
    dtypes: MixDtypes,
) -> tuple[Tensor, Tensor, Tensor]:
    J, D = 5 if xg is None else 6, xr.shape[-1]
    mu, dy = (xr, xw, xk, xv, xa, xg)[:J], (dr, dw, dk, dv, da, dg)[:J]
    read = [each for each in (*dy, delta) if each is not None]
    shape = read[0].shape
    dx, ddelta = allocate(xr, shape, dtypes.dx), allocate(xr, shape, dtypes.ddelta)
    dmu = allocate(xr, (J, D), dtypes.dmu)
    if not is_traced(dx):
        T, (BT, BD) = math.prod(shape[:-1]), strip_tile(D)
        grid = strip_grid(dx, cdiv(T, BT), cdiv(D, BD))
        partials = allocate_partials(dmu, grid[0])
        inputs = contiguous(delta), all_contiguous(mu), all_contiguous(dy)
        numbers = T, D, J, BT, BD, stages_for(*read), accumulator(read[0].dtype)
        mix_backward_kernel[grid](*inputs, *unless_empty(dx, ddelta, partials), *numbers)
        sum_partials(partials, dmu)
    return dx, ddelta, dmu


def needed_for_mixes(call: Call) -> list[str]:
    return [*MIXES, *(["delta"] if any(call.wants(*MIXES)) else [])]


@mix.backward(saving=needed_for_mixes, outputs=["r", "w", "k", "v", "a", "g"])
def mix_gradients(call: Call, *dy: Tensor | None) -> dict[str, Tensor]:
    mu = call.values(*MIXES)
    trained = [dtype for dtype in call.gradient_dtypes(*MIXES) if dtype is not None]
    delta = call.delta if trained else None
    widest = functools.reduce(torch.promote_types, trained) if trained else None
    dx_dtype, ddelta_dtype = call.gradient_dtypes("x", "delta")
    arguments: Any = delta, *mu, *dy, MixDtypes(dx_dtype, ddelta_dtype, widest)
    dx, ddelta, dmu = mix_backward(*arguments)
    dmixes = {name: row.view_as(each) for name, row, each in zip(MIXES, dmu.unbind(), mu, strict=False)}
    return {"x": dx, "delta": ddelta} | dmixes


# %% [markdown]
# RWKV-7's checkpoints store a row of parameters as `[1, 1, D]`, so we take that as well as `[D]`.


# %% tags=["ops"] module="common.arguments"
def require_row(name: str, value: Any, x: Tensor) -> None:
    require_shape(name, value, x.shape[-1:], "one number for each feature", x.device, also=(1, 1, x.shape[-1]))


# %% tags=["api"] module="rwkv7.mixing"
def fused_addcmul_rwkv7(
    hidden_states: Tensor,
    delta: Tensor,
    xr: Tensor,
    xw: Tensor,
    xk: Tensor,
    xv: Tensor,
    xa: Tensor,
    xg: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    """`hidden_states + mix · delta` for each of the mixes `xr` to `xg`, which are `[D]` or `[1, 1, D]`.

    Args:
        hidden_states: `[..., D]`.
        delta: Shaped like `hidden_states`. It usually comes from `token_shift`.

    Returns:
        Six tensors with the shape and dtype of `hidden_states`. The last is None if `xg` is.
    """
    require_tensor("hidden_states", hidden_states, "... D")
    require_shape("delta", delta, hidden_states.shape, "like hidden_states", hidden_states.device)
    mixes = {"xr": xr, "xw": xw, "xk": xk, "xv": xv, "xa": xa} | ({} if xg is None else {"xg": xg})
    for name, mu in mixes.items():
        require_row(name, mu, hidden_states)
    r, w, k, v, a, g = mix(hidden_states, delta, xr, xw, xk, xv, xa, xg)
    return r, w, k, v, a, None if xg is None else g


# %% [markdown]
# ## Checks
#
# The cases have more tiles than programs, a second strip that is mostly padding, and `float32` mixes beside 16-bit
# activations, as under PyTorch's mixed precision, or *autocast*. One has over 65,535 tokens, too many for a grid's
# second axis.


# %% tags=["checks"] module="rwkv7.mixing"
def mix_inputs(shape: tuple[int, ...], dtype: torch.dtype, mu_dtype: torch.dtype, J: int = 6) -> dict[str, Any]:
    mixes = {name: lab.randn(1, 1, shape[-1], dtype=mu_dtype) for name in MIXES[:J]}
    return {"hidden_states": lab.randn(*shape, dtype=dtype), "delta": lab.randn(*shape, dtype=dtype)} | mixes


@lab.check(
    lab.case(shape=(2, 37, 100)),
    lab.case(shape=(1, 5, 1100), J=5),
    lab.case(shape=(3, 4, 64), dtype=BF16),
    lab.case(shape=(7, 64), dtype=FP16, mu_dtype=FP16),
    lab.full_size(shape=(2, 65540, 3)),
    lab.full_size(shape=(16, 4096, 1024), dtype=BF16, mu_dtype=BF16),
    lab.full_size(shape=(3, 1001, 2560), dtype=BF16, J=5),
    lab.full_size(shape=(3, 1001, 40_001)),
)
def mixes_match_reference(
    shape: tuple[int, ...], dtype: torch.dtype = FP32, mu_dtype: torch.dtype = FP32, J: int = 6
) -> None:
    lab.assert_matches_reference(fused_addcmul_rwkv7, torch_addcmul_rwkv7, **mix_inputs(shape, dtype, mu_dtype, J))


@lab.check()
def mixes_pass_gradcheck() -> None:
    lab.assert_gradcheck(fused_addcmul_rwkv7, **mix_inputs((2, 3, 5), torch.float64, torch.float64))


# %% [markdown]
# One more check guards the promise about overwriting. `tanh` saves its output for its own backward, so its gradient
# would go wrong if ours wrote there.


# %% tags=["checks"] module="rwkv7.mixing"
@lab.check()
def mixes_leave_saved_outputs_alone() -> None:
    def after_tanh(function: Any) -> Any:
        return lambda hidden_states, delta, **mixes: function(hidden_states.tanh(), delta.tanh(), **mixes)

    inputs = mix_inputs((2, 5, 16), FP32, FP32)
    lab.assert_matches_reference(after_tanh(fused_addcmul_rwkv7), after_tanh(torch_addcmul_rwkv7), **inputs)


# %%
lab.run(mixes_match_reference, mixes_pass_gradcheck, mixes_leave_saved_outputs_alone)

# %% [markdown]
# With six of everything, the likely slip is to cross two wires. Here the gradients of two outputs are swapped. A test
# that sums the outputs sends the same $dy$ to all six, and sees nothing. Random upstream gradients differ.


# %%
def crossed(**arguments):
    r, w, *others = torch_addcmul_rwkv7(**arguments)
    return (r - w).detach() + w, (w - r).detach() + r, *others


with lab.rejected():
    lab.assert_matches_reference(crossed, torch_addcmul_rwkv7, **mix_inputs((2, 5, 16), FP32, FP32))


# %% tags=["checks"] module="rwkv7.mixing"
@lab.example(fused_addcmul_rwkv7, torch_addcmul_rwkv7)
def mix_example(sample: lab.Sample) -> dict[str, Any]:
    D = sample.H * sample.D
    mixes = {name: sample.parameter(*sample.choose((D,), (1, 1, D))) for name in MIXES[: sample.choose(5, 6)]}
    return {"hidden_states": sample.tokens(D), "delta": sample.tokens(D)} | mixes


# %% [markdown]
# ## Performance
#
# The alternative is the middle way of our count: the same kernels, with $d\mu$ left to a second visit.


# %% fold="The alternative" tags=["checks"] module="rwkv7.mixing"
class GradientsApart(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        ctx.save_for_backward(*inputs[1:])
        return mix(*inputs)

    @staticmethod
    def backward(ctx: Any, *dy: Tensor) -> Any:
        delta, *mu = ctx.saved_tensors
        first: Any = None, *mu, *dy, MixDtypes(BF16, BF16, None)
        second: Any = delta, *mu, *dy, MixDtypes(None, None, BF16)
        (dx, ddelta, _), (_, _, dmu) = mix_backward(*first), mix_backward(*second)
        return dx, ddelta, *dmu[:, None, None]


# %% [markdown]
# The coming chapters time their elementwise operators in the same way. The floor is a number of passes over a tensor
# like the first input.


# %% tags=["checks"] module="rwkv7.mixing"
SIZES, VARIANTS = [256, 1024, 4096, 16384], {"an odd length": {"T": 4099}, "ten times the length": {"T": 40960}}


def workload_of(function: Any, reference: Any, inputs: Any, passes: int, peers: Any, **more: Any) -> lab.Workload:
    least_bytes = passes * next(iter(inputs.values())).nbytes
    return lab.Workload(function, reference, inputs, least_bytes, backward=True, peers=peers, **more)


@lab.benchmark(
    "Six mixes, forward and backward, 16 × T × 1024",
    sizes=SIZES,
    target=lab.FasterThan(1.8),
    variants=VARIANTS,
    decodes=True,
)
def mix_speed(T: int = 4096) -> lab.Workload:
    inputs = mix_inputs((16, T, 1024), BF16, BF16)
    fla = lab.installed_peer("fla.ops.rwkv7.fused_addcmul", "fused_addcmul_rwkv7")
    peers = fla | lab.torch_peers(torch_addcmul_rwkv7)
    apart = {"gradients apart": lambda **arguments: GradientsApart.apply(*arguments.values())}
    return workload_of(fused_addcmul_rwkv7, torch_addcmul_rwkv7, inputs, passes=17, peers=peers, alternatives=apart)


# %%
lab.show(mix_speed)

# %% [markdown]
# Begin at the right of the plot, where the count holds. Our 17 passes run at nearly the speed of a copy. Leaving $d\mu$
# to a second visit takes a third longer, as 23 passes should, and eager PyTorch takes longer than even the 66 passes of
# our first way.
#
# Further left, our time stops shrinking, and `torch.compile` draws level. The host needs nearly half a millisecond to
# check eight arguments, make fourteen tensors and take them through autograd. In a model, that work overlaps the large
# matmuls that are queued ahead of it, and a CUDA graph removes it. As for the target, no kernel could meet it here: the
# best peer itself takes less than 1.8 times the floor.
#
# ## Takeaways
#
# - When the arithmetic is trivial, the number of passes predicts the time.
# - Outputs that share inputs belong in one kernel, and so do gradients that share an upstream gradient.
# - Form a parameter's gradient while the tile is in registers, even though its sum runs the other way.
#
# ## Exercises
#
# **1.** Token shift reads $x$ and writes $\delta$, and its backward takes two passes too. How many passes would be
# saved, in both directions together, by fusing it into this chapter's kernels? Remember that $x$ goes into both
# operators.
#
# <details markdown="1">
# <summary>Solution</summary>
#
# Apart, the two operators make 17 + 4 passes, and autograd makes three more to add their gradients for $x$: 24 in all.
# Fused, the forward reads $x$ and writes six tensors. The backward reads six and $x$, and writes $dx$. That is 15, so
# nine are saved.
#
# </details>
#
# **2.** Each output $y$ goes straight into a linear map, which computes $y\, W$. Show that the mixing can be folded
# into the matrix. Why is that a bad trade?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# Scale row $d$ of $W$ by $\mu_d$, and call the result $W'$. Then $y\, W = x\, W + \delta\, W'$. This avoids writing
# $y$, but the matmuls then read both $x$ and $\delta$ in its place, so almost no traffic is saved. And it doubles their
# flops, which cost far more than the mixing did.
#
# </details>

# %% tags=["solution"]
# The solution to exercise 2, in code
x, delta, mu, W = lab.randn(5, 8), lab.randn(5, 8), lab.randn(6, 8), lab.randn(8, 3)
lab.assert_close(x @ W + delta @ (mu[0, :, None] * W), fused_addcmul_rwkv7(x, delta, *mu)[0] @ W)

# %% [markdown]
# **3.** A mix can also take the previous token $p$ itself, as $y = \mu\, x + (1 - \mu)\, p$. Write the whole backward
# of one such mix, in five passes. `mu` is `[D]`, `dmu` is `[P, D]` partial sums, and the other tensors are `[T, D]`.
# The grid is `(P, cdiv(D, BD))`: a program's turn, and its strip.


# %%
# The checker of exercise 3. Run it before the cell below.
@lab.exercise(hint="μ multiplies both tokens, so its gradient reads both. Keep that sum outside the loop.")
def mix_with_previous(kernel):
    T, D, P = 19, 20, 2
    x, p, mu = leaves = [lab.randn(*shape).requires_grad_() for shape in [(T, D), (T, D), (D,)]]
    dy, dx, dp, dmu = lab.randn(T, D), lab.unwritten(T, D), lab.unwritten(T, D), lab.unwritten(P, D)
    kernel[(P, cdiv(D, 16))](x, p, mu, dy, dx, dp, dmu, T, D, BT=4, BD=16)
    expected = torch.autograd.grad(mu * x + (1 - mu) * p, leaves, dy)
    for name, ours, right in zip(("dx", "dp", "dmu"), (dx, dp, dmu.sum(0)), expected, strict=True):
        lab.assert_close(ours, right, name=name)


# %% tags=["exercise"]
@jit
def my_one_mix_kernel(
    x_ptr, p_ptr, mu_ptr, dy_ptr, dx_ptr, dp_ptr, dmu_ptr, T, D: tl.constexpr, BT: tl.constexpr, BD: tl.constexpr
):
    # Find the strip's columns, and load mu.
    # For each of this program's tiles: store dx and dp, and add to the partial sum.
    # End with store_partial.
    pass


mix_with_previous.attempt(my_one_mix_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# The gradients are $dx = \mu\, dy$, $dp = (1 - \mu)\, dy$ and $d\mu = \sum_t (x_t - p_t)\, dy_t$. One load of $dy$
# serves all three.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 3, in code
@jit
def one_mix_kernel(
    x_ptr, p_ptr, mu_ptr, dy_ptr, dx_ptr, dp_ptr, dmu_ptr, T, D: tl.constexpr, BT: tl.constexpr, BD: tl.constexpr
):
    d = tl.program_id(1) * BD + tl.arange(0, BD)[None, :]
    mu, dmu = load(mu_ptr, d, d < D, tl.float32), tl.zeros([BT, BD], tl.float32)
    for start in range(tl.program_id(0).to(tl.int64) * BT, T, tl.num_programs(0) * BT):
        t = start + tl.arange(0, BT)[:, None]
        at, inside = t * D + d, (t < T) & (d < D)
        dy = load(dy_ptr, at, inside, tl.float32)
        dmu += (load(x_ptr, at, inside, tl.float32) - load(p_ptr, at, inside, tl.float32)) * dy
        tl.store(dx_ptr + at, mu * dy, mask=inside)
        tl.store(dp_ptr + at, (1 - mu) * dy, mask=inside)
    store_partial(dmu_ptr, dmu, d, D)


mix_with_previous.verify(one_mix_kernel)

# %% [markdown]
# ## Sources
#
# - RWKV-7 is due to Bo Peng and others, in *RWKV-7 "Goose" with Expressive Dynamic State Evolution*. Our picture
#   follows the [demonstration model](https://github.com/BlinkDL/RWKV-LM/blob/main/RWKV-v7/rwkv_v7_demo.py) in RWKV-LM,
#   and leaves out details that later chapters add: the activations after some of the linear maps, a learned scale
#   before `l2norm`, and the blending of $v$ with the first layer's.
# - The cut of the block into operators, and their names, are those of `fla/ops/rwkv7` in
#   [fla](https://github.com/fla-org/flash-linear-attention).
