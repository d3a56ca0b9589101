# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # RWKV-7's gates
#
# **Needs:** [Keys and gates](09_keys_and_gates.py).
#
# We now have a kernel for every coloured box in [the map of the block](08_mixing.py). The next part puts them to work
# in a language model. But first comes the question that should come before any new kernel: where does the time go? The
# answer sends us to the small steps that the map left out, and this chapter and the next fuse them. Most of those steps
# are *gates*: sigmoids that say how much to forget, to erase or to blend.

# %%
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP16, FP32
from fla_book.checks.rwkv7.mixing import VARIANTS, workload_of
from fla_book.ops.common.arguments import require_heads
from fla_book.ops.common.l2norm import l2norm, l2norm_ref
from fla_book.ops.common.memory import load, slot_and_channels, store_if_wanted
from fla_book.ops.common.norms import normalise, normalise_backward
from fla_book.ops.common.reductions import store_partial, sum_partials
from fla_book.ops.common.strips import allocate_partials, stages_for, strip_grid
from fla_book.ops.rwkv7.heads import gate_sizes, head_tile
from fla_book.ops.rwkv7.key_update import fused_k_rwkv7
from fla_book.runtime import (
    Call,
    accumulator,
    accumulator_dtype,
    all_contiguous,
    allocate,
    allocate_gradients,
    cdiv,
    is_traced,
    jit,
    operator,
    require_number,
    require_shape,
    unless_empty,
)

# %% [markdown]
# ## Where the time goes
#
# Suppose that we build the model from the operators so far, and let PyTorch do the rest. Here is a
# [profile](../1_triton/08_debugging.py#Reading-a-profile) of one forward and backward pass, with the kernels' times
# summed by kind. The model has 12 layers of 768 features, and takes 8 × 4,096 tokens.
# [A later chapter](../6_models/02_language_model.py) shows how it was recorded.

# %% tags=["figure"]
profile = lab.outcome("step_profile")
lab.plot_bars(f"One step, before fusing, on an {profile.machine.card}", "ms", {"before": profile.findings["before"]})

# %% [markdown]
# The matmuls lead, as they should. But second place does not go to the recurrence, which has a whole part of the book.
# It goes to the elementwise sigmoids, products and sums that we left to PyTorch, which take a quarter of the step. They
# lie on both sides of the recurrence, and we begin with the way in.
#
# ## The problem
#
# The linear maps do not hand the recurrence what it needs. For the decay and the rate they give $z^w$ and $z^\alpha$,
# which may be any numbers, and are called *logits*. Each gets a learned bias, and then goes through the sigmoid
# $\sigma(z) = 1 / (1 + e^{-z})$, which lies between 0 and 1. The key $k$ gives both the direction $\kappa$ and the key
# $k'$ that is written. For a single head,
#
# $$
# \begin{aligned}
# w &= -\lambda\, \sigma(z^w + w_0), \\
# \alpha &= \sigma(z^\alpha + \alpha_0), \\
# \kappa &= \operatorname{l2norm}(k\, \nu), \\
# k' &= k\, \big(1 + (\alpha - 1)\, \mu\big), \\
# a &= -\kappa, \qquad b = \kappa\, \alpha .
# \end{aligned}
# $$
#
# All products are elementwise. The constant $\lambda = e^{-1/2} \approx 0.607$ is the reason that RWKV-7's decay is
# always [bounded](../4_dplr/05_dplr_rule.py), so that the chunked kernel can take its fast way. The four rows $w_0$,
# $\alpha_0$, $\nu$ and $\mu$ are learned, and are the arguments `w0`, `a0`, `k_k` and `k_a`. We met $k'$ in
# [the key update](09_keys_and_gates.py#The-key-update). The recurrence takes $w$, $k'$, $a$ and $b$. It erases by
# reading the state with $a$, and writing the result back under $b$.

# %% tags=["figure"]
lab.draw_flow(
    "Two logits and a key become the decay and the three keys of the recurrence",
    [
        [lab.Step("three of the linear maps", 0, 12)],
        [
            lab.Step("bias, sigmoid", 0, 3.6, 1, {1.8: "decay's logit"}),
            lab.Step("bias, sigmoid", 4.2, 7.8, 1, {6: "rate's logit"}),
            lab.Step("scale, l2norm", 8.4, 12, 1, {10.2: "k"}),
        ],
        [lab.Step("products, which also read k", 4.2, 12, 1, {6: "α", 10.2: "κ"})],
        [lab.Step("the recurrence", 0, 12, 3, {1.8: "w", 5.5: "k′", 8.1: "a", 10.7: "b"})],
    ],
)

# %% [markdown]
# The reference takes its tensors with the heads apart, as `[..., H, K]`, and its rows as `[H, K]`.

# %% tags=["ops"] module="rwkv7.gates"
LARGEST_DECAY = math.exp(-0.5)


# %% tags=["api"] module="rwkv7.gates"
def prepare_rwkv7_ref(
    k: Tensor, zw: Tensor, za: Tensor, w0: Tensor, a0: Tensor, k_k: Tensor, k_a: Tensor, eps: float = 1e-24
) -> tuple[Tensor, ...]:
    """`prepare_rwkv7` in plain PyTorch."""
    dtype = k.dtype
    k, zw, za = (each.to(accumulator_dtype(dtype)) for each in (k, zw, za))
    w, alpha, kappa = -LARGEST_DECAY * (zw + w0).sigmoid(), (za + a0).sigmoid(), l2norm_ref(k * k_k, eps)
    return tuple(each.to(dtype) for each in (w, k * (1 + (alpha - 1) * k_a), -kappa, kappa * alpha))


# %% [markdown]
# ## The backward pass
#
# We go from the last line to the first. Both $\kappa$ and $\alpha$ were used twice, so each gets two terms:
#
# $$
# d\kappa = \alpha\, db - da, \qquad d\alpha = \kappa\, db + k\, \mu\, dk' .
# $$
#
# Let $p = k\, \nu$ be what went into `l2norm`, and $s$ its inverse length. From that operator we know that
# $dp = s\, (d\kappa - \kappa \sum_i \kappa_i\, d\kappa_i)$. The key was used twice as well:
#
# $$
# dk = \nu\, dp + \big(1 + (\alpha - 1)\, \mu\big)\, dk' .
# $$
#
# A sigmoid's slope is $\sigma\, (1 - \sigma)$. For the rate, $\sigma$ is $\alpha$ itself. For the decay it is
# $\sigma(z^w + w_0)$. So
#
# $$
# \begin{aligned}
# dz^\alpha &= \alpha\, (1 - \alpha)\, d\alpha, \\
# dz^w &= -\lambda\, \sigma\, (1 - \sigma)\, dw .
# \end{aligned}
# $$
#
# Last come the rows, which sum over the tokens. A bias has the gradient of the logit that it was added to:
#
# $$
# \begin{aligned}
# dw_0 &= \textstyle\sum_t dz^w_t, & d\nu &= \textstyle\sum_t k_t\, dp_t, \\
# d\alpha_0 &= \textstyle\sum_t dz^\alpha_t, & d\mu &= \textstyle\sum_t k_t\, (\alpha_t - 1)\, dk'_t .
# \end{aligned}
# $$

# %%
inputs = [lab.randn(*shape, dtype=torch.float64).requires_grad_() for shape in 3 * [(5, 2, 8)] + 4 * [(2, 8)]]
k, zw, za, w0, alpha0, nu, mu = inputs
w, k_new, a, b = outputs = prepare_rwkv7_ref(*inputs)
dw, dk_new, da, db = upstream = [torch.randn_like(each) for each in outputs]

alpha, kappa, s = (za + alpha0).sigmoid(), -a, 1 / (k * nu).norm(dim=-1, keepdim=True)
dkappa, dalpha = alpha * db - da, kappa * db + k * mu * dk_new
dp = s * (dkappa - kappa * (kappa * dkappa).sum(-1, keepdim=True))
dk, sigma = nu * dp + (1 + (alpha - 1) * mu) * dk_new, (zw + w0).sigmoid()
dzw, dza = -LARGEST_DECAY * sigma * (1 - sigma) * dw, alpha * (1 - alpha) * dalpha
by_hand = dk, dzw, dza, *(each.sum(0) for each in (dzw, dza, k * dp, k * (alpha - 1) * dk_new))
for ours, expected in zip(by_hand, torch.autograd.grad(outputs, inputs, upstream), strict=True):
    lab.assert_close(ours, expected)

# %% [markdown]
# ## The cost
#
# The forward reads three tensors and writes four. The backward reads three again and four upstream gradients, and
# writes three. That is 17 passes. Step by step, the same work takes about 60, since each step writes a tensor for the
# next to read, and autograd adds up the gradients of whatever was used twice.
#
# Only the three inputs are held for the backward, which makes the sigmoids and $\kappa$ again.
#
# ## The kernels
#
# There is a sum along each head, and there are sums over the tokens. That was the case for
# [the output gate](09_keys_and_gates.py#The-gated-output) too, so we take its tile: `BH` heads of one token, with a
# head in each row. With this many tensors of one shape, it pays to load and store them as tuples.


# %% tags=["ops"] module="rwkv7.heads"
@jit
def load_all(ptrs: tl.tuple, at: tl.tensor, inside: tl.tensor, ACC: tl.constexpr) -> tl.tuple:
    tiles: tl.tuple = ()
    for j in tl.static_range(len(ptrs)):
        tiles += (load(ptrs[j], at, inside, ACC),)
    return tiles


@jit
def store_all(ptrs: tl.tuple, at: tl.tensor, tiles: tl.tuple, inside: tl.tensor) -> None:
    for j in tl.static_range(len(tiles)):
        store_if_wanted(ptrs[j], at, tiles[j], inside)


@jit
def store_partials(ptr: tl.tensor, at: tl.tensor, sums: tl.tuple, inside: tl.tensor, D: tl.constexpr) -> None:
    """This program's partial sums for several rows of D numbers, side by side."""
    for j in tl.static_range(len(sums)):
        store_partial(ptr, sums[j][None, :, :], tl.where(inside, j * D + at, len(sums) * D)[None, :, :], len(sums) * D)


# %% [markdown]
# The kernels are now the formulas, line for line. An l2 norm is an RMS norm whose sum is divided by 1, so with `D=1`
# the norm's own functions give $\kappa$ and $dp$.


# %% tags=["ops"] module="rwkv7.gates"
@jit
def rwkv7_gates_kernel(
    input_ptrs: tl.tuple,
    row_ptrs: tl.tuple,
    output_ptrs: tl.tuple,
    eps: tl.float64,
    largest: tl.float64,
    H: tl.constexpr,
    K: tl.constexpr,
    BH: tl.constexpr,
    BK: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    t, h = slot_and_channels(H, BH)
    row, inside = head_tile(0, h, H, K, BK)
    k, zw, za = load_all(input_ptrs, t * H * K + row, inside, ACC)
    w0, alpha0, nu, mu = load_all(row_ptrs, row, inside, ACC)
    w, alpha = -largest.to(ACC) * tl.sigmoid(zw + w0), tl.sigmoid(za + alpha0)
    kappa, _, _ = normalise(k * nu, inside, eps, D=1, RMS=True)
    store_all(output_ptrs, t * H * K + row, (w, k * (1 + (alpha - 1) * mu), -kappa, kappa * alpha), inside)


@jit(do_not_specialize=["T"])
def rwkv7_gates_backward_kernel(
    input_ptrs: tl.tuple,
    row_ptrs: tl.tuple,
    upstream_ptrs: tl.tuple,
    gradient_ptrs: tl.tuple,
    partials_ptr: tl.tensor,
    eps: tl.float64,
    largest: tl.float64,
    T: tl.int64,
    H: tl.constexpr,
    K: tl.constexpr,
    BH: tl.constexpr,
    BK: tl.constexpr,
    STAGES: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    row, inside = head_tile(0, tl.program_id(1).to(tl.int64) * BH + tl.arange(0, BH), H, K, BK)
    w0, alpha0, nu, mu = load_all(row_ptrs, row, inside, ACC)
    zero = tl.zeros([BH, BK], ACC)
    dw0, dalpha0, dnu, dmu = zero, zero, zero, zero
    for t in tl.range(tl.program_id(0).to(tl.int64), T, tl.num_programs(0), num_stages=STAGES):
        k, zw, za = load_all(input_ptrs, t * H * K + row, inside, ACC)
        dw, dk_new, da, db = load_all(upstream_ptrs, t * H * K + row, inside, ACC)
        sigma, alpha = tl.sigmoid(zw + w0), tl.sigmoid(za + alpha0)
        kappa, _mean, s = normalise(k * nu, inside, eps, D=1, RMS=True)
        dp = normalise_backward(kappa, alpha * db - da, s, D=1, RMS=True)
        dk = nu * dp + (1 + (alpha - 1) * mu) * dk_new
        dzw = -largest.to(ACC) * sigma * (1 - sigma) * dw
        dza = alpha * (1 - alpha) * (kappa * db + k * mu * dk_new)
        store_all(gradient_ptrs, t * H * K + row, (dk, dzw, dza), inside)
        dw0, dalpha0, dnu, dmu = dw0 + dzw, dalpha0 + dza, dnu + k * dp, dmu + k * (alpha - 1) * dk_new
    store_partials(partials_ptr, row, (dw0, dalpha0, dnu, dmu), inside, H * K)


# %% [markdown]
# The next chapter's kernels have the same outline, so we write the host's side once for both. A backward gets tuples of
# the inputs, of the rows and of the upstream gradients. It returns the inputs' gradients, and then the rows', stacked,
# in the widest of their dtypes. `gradients_by_heads` takes those apart, and gives each its name.
# [`require_heads`](../2_linear_attention/03_states.py) checks a tensor's axes, and the size of its heads.


# %% tags=["ops"] module="rwkv7.heads"
Tensors = Sequence[Tensor]


def launch_by_heads(kernel: Any, inputs: Tensors, rows: Tensors, outputs: Any, *numbers: float) -> None:
    if not is_traced(x := inputs[0]):
        T, H, K, _, BH, BK, _ = gate_sizes(x, x)
        pointers = all_contiguous(inputs), all_contiguous(rows), outputs
        kernel[(T * cdiv(H, BH),)](*pointers, *numbers, H, K, BH, BK, accumulator(x.dtype))


def launch_back_by_heads(
    kernel: Any, inputs: Tensors, rows: Tensors, upstream: Tensors, wanted: list[bool], *numbers: float
) -> Any:
    x, widest = inputs[0], functools.reduce(torch.promote_types, [each.dtype for each in rows])
    wants_inputs, wants_rows = wanted[: len(inputs)], wanted[len(inputs) :]
    dinputs = allocate_gradients(inputs, wants_inputs)
    drows = allocate(x, (len(rows), *rows[0].shape), widest if any(wants_rows) else None)
    if not is_traced(x):
        T, H, K, _, BH, BK, _ = gate_sizes(x, x)
        grid = strip_grid(x, T, cdiv(H, BH), per_sm=2)
        partials = allocate_partials(drows, grid[0])
        read = all_contiguous(inputs), all_contiguous(rows), all_contiguous(upstream)
        written = tuple(unless_empty(*dinputs)), *unless_empty(partials)
        kernel[grid](*read, *written, *numbers, T, H, K, BH, BK, stages_for(*inputs), accumulator(x.dtype))
        sum_partials(partials, drows)
    return *dinputs, drows


def gradients_by_heads(backward: Any, call: Call, names: Sequence[str], *others: Any) -> dict[str, Tensor]:
    """`backward` takes the tensors with these names, then `others`, and then which gradients are wanted."""
    *dinputs, drows = backward(*call.values(*names), *others, call.wants(*names))
    return dict(zip(names, [*dinputs, *drows.unbind()], strict=False))  # drows is empty if no row is trained


def require_heads_and_rows(tensors: dict[str, Tensor], rows: dict[str, Tensor]) -> None:
    name, x = next(iter(tensors.items()))
    require_heads(name, x, "... H K")
    for other, tensor in tensors.items():
        require_shape(other, tensor, x.shape, f"like {name}", x.device)
    for other, tensor in rows.items():
        require_shape(other, tensor, x.shape[-2:], "one number for each feature of each head", x.device)


# %% [markdown]
# That leaves little for the operator itself. An output that was never used has no upstream gradient, and zeros stand in
# for it. The recurrence uses all four, so that case need not be fast.


# %% tags=["ops"] module="rwkv7.gates"
@operator
def rwkv7_gates(
    k: Tensor, zw: Tensor, za: Tensor, w0: Tensor, a0: Tensor, k_k: Tensor, k_a: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    w, k_new, a, b = outputs = tuple(k.new_empty(k.shape) for _ in range(4))
    launch_by_heads(rwkv7_gates_kernel, (k, zw, za), (w0, a0, k_k, k_a), outputs, eps, LARGEST_DECAY)
    return w, k_new, a, b


@operator
def rwkv7_gates_backward(
    k: Tensor,
    zw: Tensor,
    za: Tensor,
    w0: Tensor,
    a0: Tensor,
    k_k: Tensor,
    k_a: Tensor,
    dw: Tensor,
    dk_new: Tensor,
    da: Tensor,
    db: Tensor,
    eps: float,
    wanted: list[bool],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    inputs, rows, upstream = (k, zw, za), (w0, a0, k_k, k_a), (dw, dk_new, da, db)
    return launch_back_by_heads(rwkv7_gates_backward_kernel, inputs, rows, upstream, wanted, eps, LARGEST_DECAY)


GATES_NAMES = ("k", "zw", "za"), ("w0", "a0", "k_k", "k_a")
GATES_INPUTS = GATES_NAMES[0] + GATES_NAMES[1]


@rwkv7_gates.backward(saving=GATES_INPUTS, outputs=["w", "k_new", "a", "b"])
def rwkv7_gates_gradients(call: Call, *upstream: Tensor | None) -> dict[str, Tensor]:
    filled = [torch.zeros_like(call.k) if each is None else each for each in upstream]
    return gradients_by_heads(rwkv7_gates_backward, call, GATES_INPUTS, *filled, call.eps)


# %% tags=["api"] module="rwkv7.gates"
def prepare_rwkv7(
    k: Tensor, zw: Tensor, za: Tensor, w0: Tensor, a0: Tensor, k_k: Tensor, k_a: Tensor, eps: float = 1e-24
) -> tuple[Tensor, ...]:
    """The `w`, `k`, `a` and `b` that `chunk_rwkv7` takes, from what RWKV-7's linear maps give.

    With `rate = sigmoid(za + a0)` and `kk = l2norm(k · k_k, eps)`, they are `−exp(−0.5) · sigmoid(zw + w0)`,
    `k · (1 + (rate − 1) · k_a)`, `−kk` and `kk · rate`.

    Args:
        k: `[..., H, K]`, with K at most 256.
        zw: The decay's logit, shaped like `k`. So is the rate's, `za`.
        w0: `[H, K]`. So are `a0`, `k_k` and `k_a`.
        eps: Added to the square of a key's length. The default agrees with `torch.nn.functional.normalize`. As
            there, a key of zero has a huge gradient, which overflows float16.

    Returns:
        Four tensors with the shape and dtype of `k`.
    """
    require_heads_and_rows({"k": k, "zw": zw, "za": za}, {"w0": w0, "a0": a0, "k_k": k_k, "k_a": k_a})
    return rwkv7_gates(k, zw, za, w0, a0, k_k, k_a, require_number("eps", eps, at_least=0))


# %% [markdown]
# ## The value residual
#
# One more step stands between the maps and the recurrence. Every layer but the first blends its value $v$ with the one
# that the *first* layer made for the same token, $v^\text{first}$. That gives a deep layer direct access to what the
# token was. The share $m$ comes from a third logit $z$, with its own learned bias $v_0$:
#
# $$
# m = \sigma(z + v_0), \qquad y = v + m\, (v^\text{first} - v) .
# $$


# %% tags=["api"] module="rwkv7.value_residual"
def blend_values_ref(v: Tensor, v_first: Tensor, z: Tensor, v0: Tensor) -> Tensor:
    """`blend_values` in plain PyTorch."""
    wide = accumulator_dtype(v.dtype)
    return (v + (z.to(wide) + v0).sigmoid() * (v_first.to(wide) - v)).to(v.dtype)


# %% [markdown]
# The two values get $dv^\text{first} = m\, dy$ and $dv = (1 - m)\, dy$. The logit and its bias get
#
# $$
# dz = m\, (1 - m)\, (v^\text{first} - v)\, dy, \qquad dv_0 = \textstyle\sum_t dz_t .
# $$
#
# It is tempting to write $v^\text{first} - y$ for $(1 - m)\, (v^\text{first} - v)$, and to save $y$ in place of $v$,
# since the recurrence saves $y$ anyway. But a result is [the caller's to overwrite](04_dropout_add_norm.py#The-cost).

# %%
v, v_first, z, v0 = inputs = [lab.randn(*s, dtype=torch.float64).requires_grad_() for s in 3 * [(5, 8)] + [(8,)]]
y, dy, m = blend_values_ref(*inputs), torch.randn_like(v), (z + v0).sigmoid()
dz = m * (1 - m) * (v_first - v) * dy
for ours, expected in zip([(1 - m) * dy, m * dy, dz, dz.sum(0)], torch.autograd.grad(y, inputs, dy), strict=True):
    lab.assert_close(ours, expected)

# %% [markdown]
# That is four passes forward and seven backward. The blend shares no tensor with the gates above, so one kernel for
# both would save nothing. It has no sum along a head either. But the tile of heads serves all the same, and then the
# host's side is already written.


# %% tags=["ops"] module="rwkv7.value_residual"
@jit
def blend_kernel(
    input_ptrs: tl.tuple,
    row_ptrs: tl.tuple,
    y_ptr: tl.tensor,
    H: tl.constexpr,
    K: tl.constexpr,
    BH: tl.constexpr,
    BK: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    t, h = slot_and_channels(H, BH)
    row, inside = head_tile(0, h, H, K, BK)
    v, v_first, z = load_all(input_ptrs, t * H * K + row, inside, ACC)
    m = tl.sigmoid(z + load(row_ptrs[0], row, inside, ACC))
    tl.store(y_ptr + t * H * K + row, v + m * (v_first - v), mask=inside)


@jit(do_not_specialize=["T"])
def blend_backward_kernel(
    saved_ptrs: tl.tuple,
    row_ptrs: tl.tuple,
    upstream_ptrs: tl.tuple,
    gradient_ptrs: tl.tuple,
    partials_ptr: tl.tensor,
    T: tl.int64,
    H: tl.constexpr,
    K: tl.constexpr,
    BH: tl.constexpr,
    BK: tl.constexpr,
    STAGES: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    row, inside = head_tile(0, tl.program_id(1).to(tl.int64) * BH + tl.arange(0, BH), H, K, BK)
    v0, dv0 = load(row_ptrs[0], row, inside, ACC), tl.zeros([BH, BK], ACC)
    for t in tl.range(tl.program_id(0).to(tl.int64), T, tl.num_programs(0), num_stages=STAGES):
        v, v_first, z, dy = load_all(saved_ptrs + upstream_ptrs, t * H * K + row, inside, ACC)
        m = tl.sigmoid(z + v0)
        dz = m * (1 - m) * (v_first - v) * dy
        store_all(gradient_ptrs, t * H * K + row, ((1 - m) * dy, m * dy, dz), inside)
        dv0 += dz
    store_partials(partials_ptr, row, (dv0,), inside, H * K)


@operator
def blend(v: Tensor, v_first: Tensor, z: Tensor, v0: Tensor) -> Tensor:
    y = v.new_empty(v.shape)
    launch_by_heads(blend_kernel, (v, v_first, z), (v0,), y)
    return y


@operator
def blend_backward(
    v: Tensor, v_first: Tensor, z: Tensor, v0: Tensor, dy: Tensor, wanted: list[bool]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return launch_back_by_heads(blend_backward_kernel, (v, v_first, z), (v0,), (dy,), wanted)


@blend.backward(saving=["v", "v_first", "z", "v0"])
def blend_gradients(call: Call, dy: Tensor) -> dict[str, Tensor]:
    return gradients_by_heads(blend_backward, call, ["v", "v_first", "z", "v0"], dy)


# %% tags=["api"] module="rwkv7.value_residual"
def blend_values(v: Tensor, v_first: Tensor, z: Tensor, v0: Tensor) -> Tensor:
    """RWKV-7's value residual: `v + sigmoid(z + v0) · (v_first − v)`.

    Args:
        v: `[..., H, K]`, with K at most 256.
        v_first: The first layer's values, shaped like `v`. So is the logit `z`.
        v0: `[H, K]`.

    Returns:
        A tensor with the shape and dtype of `v`.
    """
    require_heads_and_rows({"v": v, "v_first": v_first, "z": z}, {"v0": v0})
    return blend(v, v_first, z, v0)


# %% [markdown]
# ## Checks
#
# The cases have padded tiles, several strips, and the model's own shape. Some have their rows in `float32`, as they are
# under autocast. A `spread` of 4 drives the sigmoids far towards 0 and 1.

# %% tags=["checks"] module="rwkv7.gates"
BLEND_NAMES = ("v", "v_first", "z"), ("v0",)
HEAD_CASES = (
    lab.case(shape=(2, 4, 3, 20), dtype=FP32, row_dtype=FP32),
    lab.case(shape=(3, 7, 256), dtype=BF16, row_dtype=FP32),
    lab.case(shape=(7, 2, 64), dtype=FP16, row_dtype=FP16, spread=4),
    lab.full_size(shape=(8, 4096, 12, 64), dtype=BF16, row_dtype=BF16),
    lab.full_size(shape=(3, 1001, 40, 64), dtype=BF16, row_dtype=FP32, spread=4),
    lab.full_size(shape=(65537, 3, 100), dtype=FP32, row_dtype=FP32),
)


def head_inputs(
    names: Any, shape: Sequence[int], dtype: torch.dtype, row_dtype: torch.dtype, spread: float = 1
) -> dict[str, Any]:
    of_tokens, of_rows = names
    tensors = {name: spread * lab.randn(*shape, dtype=dtype) for name in of_tokens}
    return tensors | {name: lab.randn(*shape[-2:], dtype=row_dtype) for name in of_rows}


@lab.check(*HEAD_CASES)
def gates_match_reference(**case: Any) -> None:
    lab.assert_matches_reference(prepare_rwkv7, prepare_rwkv7_ref, **head_inputs(GATES_NAMES, **case))
    lab.assert_matches_reference(blend_values, blend_values_ref, **head_inputs(BLEND_NAMES, **case))


@lab.check()
def gates_pass_gradcheck() -> None:
    lab.assert_gradcheck(prepare_rwkv7, **head_inputs(GATES_NAMES, (3, 2, 5), torch.float64, torch.float64))
    lab.assert_gradcheck(blend_values, **head_inputs(BLEND_NAMES, (3, 2, 5), torch.float64, torch.float64))


# %% [markdown]
# The published model makes $\kappa$ with PyTorch's `normalize`, which leaves even a very short key with length one, and
# a key of zero at zero. Our tiny `eps` is there to do the same.


# %% tags=["checks"] module="rwkv7.gates"
@lab.check(lab.case(size=1e-5), lab.case(size=0))
def short_keys_are_normalised(size: float, eps: float = 1e-24) -> None:
    inputs = head_inputs(GATES_NAMES, (3, 2, 16), FP32, FP32)
    inputs["k"] *= size
    _, _, a, _ = prepare_rwkv7(**inputs, eps=eps)
    lab.assert_close(-a, torch.nn.functional.normalize(inputs["k"] * inputs["k_k"], dim=-1))


# %%
lab.run(gates_match_reference, gates_pass_gradcheck, short_keys_are_normalised)

# %% [markdown]
# The default `eps` of `l2norm`, `1e-6`, looks harmless, but would give another model wherever a key is short.

# %%
with lab.rejected():
    short_keys_are_normalised.function(size=1e-3, eps=1e-6)

# %% [markdown]
# Both operators join the contract.


# %% tags=["checks"] module="rwkv7.gates"
def head_sample(names: Any, sample: lab.Sample) -> dict[str, Any]:
    of_tokens, of_rows = names
    tensors = {name: sample.tokens(sample.H, sample.D) for name in of_tokens}
    return tensors | {name: sample.parameter(sample.H, sample.D) for name in of_rows}


@lab.example(prepare_rwkv7, prepare_rwkv7_ref)
def gates_example(sample: lab.Sample) -> dict[str, Any]:
    return head_sample(GATES_NAMES, sample) | {"eps": 0.5}


@lab.example(blend_values, blend_values_ref)
def blend_example(sample: lab.Sample) -> dict[str, Any]:
    return head_sample(BLEND_NAMES, sample)


# %% [markdown]
# ## Performance
#
# "Step by step" is the version that the profile above measured: our earlier operators, with PyTorch between them. fla
# has no operator for either job. The size is the model's, 12 heads of 64.


# %% tags=["checks"] module="rwkv7.gates"
SIZES = [1024, 4096, 16384]


def gates_by_steps(k: Tensor, zw: Tensor, za: Tensor, w0: Tensor, a0: Tensor, k_k: Tensor, k_a: Tensor) -> Any:
    w, alpha, kappa = -LARGEST_DECAY * (zw + w0).sigmoid(), (za + a0).sigmoid(), l2norm(k * k_k, 1e-24)
    return w, fused_k_rwkv7(k.flatten(-2), alpha.flatten(-2), k_a.flatten()).view_as(k), -kappa, kappa * alpha


def blend_by_steps(v: Tensor, v_first: Tensor, z: Tensor, v0: Tensor) -> Tensor:
    return torch.lerp(v, v_first, (z + v0).sigmoid())


def head_workload(function: Any, reference: Any, by_steps: Any, names: Any, T: int, passes: int) -> lab.Workload:
    inputs = head_inputs(names, (32, T, 12, 64), BF16, BF16)
    compiled = {"torch.compile": torch.compile(reference, dynamic=False)}
    return workload_of(function, reference, inputs, passes, compiled, alternatives={"step by step": by_steps})


@lab.benchmark("RWKV-7's gates, forward and backward, 32 × T × 12 × 64", sizes=SIZES, variants=VARIANTS, decodes=True)
def prepare_speed(T: int = 4096) -> lab.Workload:
    return head_workload(prepare_rwkv7, prepare_rwkv7_ref, gates_by_steps, GATES_NAMES, T, 17)


@lab.benchmark("Value residual, forward and backward, 32 × T × 12 × 64", sizes=SIZES, variants=VARIANTS, decodes=True)
def blend_speed(T: int = 4096) -> lab.Workload:
    return head_workload(blend_values, blend_values_ref, blend_by_steps, BLEND_NAMES, T, 11)


# %%
lab.show(prepare_speed)
lab.show(blend_speed)

# %% [markdown]
# With enough tokens, both run at nearly the speed of a copy. The gates are about four times as fast as their steps,
# much as the count of passes said. `torch.compile` gets part of the way. On the left, where we wait for the host, it
# even passes our blend.
#
# ## Takeaways
#
# - Profile before you fuse. Steps that are too small to draw can together cost more than the one at the centre.
# - Fusing pays where steps share tensors, or hand them to each other.
# - Prefer to save inputs for the backward pass. A result is the caller's to overwrite.
#
# ## Exercises
#
# **1.** Suppose that the value residual had one logit for each head, so that $m = \sigma(z)$ is shared by the head's
# features. Write its backward. `z` and `dz` are `[T, H]`, the other tensors are `[T, H, K]`, and the grid has
# `T * cdiv(H, BH)` programs. `gradient_ptrs` is the tuple of $dv$ and $dv^\text{first}$.


# %%
# The checker of exercise 1. Run it before the cell below.
@lab.exercise(hint="A number that serves several features gets the sum of their gradients.")
def blend_by_heads(kernel):
    v, v_first, z = leaves = [lab.randn(2, 3, K).requires_grad_() for K in (20, 20, 1)]
    dy, (dv, dv_first, dz) = lab.randn(2, 3, 20), (lab.unwritten(*each.shape) for each in leaves)
    kernel[(2 * cdiv(3, 2),)]((v, v_first, dy), z, (dv, dv_first), dz, H=3, K=20, BH=2, BK=32)
    expected = torch.autograd.grad(torch.lerp(v, v_first, z.sigmoid()), leaves, dy)
    for name, ours, right in zip(("dv", "dv_first", "dz"), (dv, dv_first, dz), expected, strict=True):
        lab.assert_close(ours.flatten(), right.flatten(), name=name)


# %% tags=["exercise"]
@jit
def my_share_kernel(input_ptrs, z_ptr, gradient_ptrs, dz_ptr, H: tl.constexpr, K, BH: tl.constexpr, BK: tl.constexpr):
    t, h = slot_and_channels(H, BH)
    # Load v, v_first and dy from input_ptrs, and z as a column. Store the three gradients.


blend_by_heads.attempt(my_share_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# Now $dz$ has a sum along the head, which is a row of the tile.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 1, in code
@jit
def share_kernel(input_ptrs, z_ptr, gradient_ptrs, dz_ptr, H: tl.constexpr, K, BH: tl.constexpr, BK: tl.constexpr):
    t, h = slot_and_channels(H, BH)
    at, inside = head_tile(t, h, H, K, BK)
    v, v_first, dy = load_all(input_ptrs, at, inside, tl.float32)
    m = tl.sigmoid(load(z_ptr, t * H + h, h < H, tl.float32))
    store_all(gradient_ptrs, at, ((1 - m[:, None]) * dy, m[:, None] * dy), inside)
    tl.store(dz_ptr + t * H + h, m * (1 - m) * tl.sum((v_first - v) * dy, axis=1), mask=h < H)


blend_by_heads.verify(share_kernel)

# %% [markdown]
# ## Sources
#
# - The formulas are those of the [training code](https://github.com/BlinkDL/RWKV-LM/tree/main/RWKV-v7/train_temp) of
#   Peng and others, *RWKV-7 "Goose" with Expressive Dynamic State Evolution*. It too fuses these gates and the value
#   residual, in CUDA.
