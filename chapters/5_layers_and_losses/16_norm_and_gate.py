# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # A norm and an output gate
#
# **Needs:** [Normalisation](02_normalisation.py).
#
# Gated DeltaNet, its relative KDA, GLA and Mamba-2 all end their layer with the same two steps. In one order or the
# other, they normalise what the recurrence put out, and multiply it by a gate. This chapter fuses the two, and
# [the next](17_gated_norm.py) ships the result. The calculus is short, so we also have time for addresses: the gate is
# often a few columns of a wider tensor, and we want to read it where it lies.

# %%
import math
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor, nn

from fla_book import lab
from fla_book.ops.common.norms import norm_ref
from fla_book.ops.layers.add_norm import residual_dtype
from fla_book.runtime import accumulator_dtype, jit

# %% [markdown]
# ## The problem
#
# [As in RWKV-7](13_gated_group_norm.py), each head's output $x$, a row of $D$ features, gets a norm, here an RMS norm.
# That removes the head's way of saying "I have nothing to add for this token". The *output gate* gives it back. A
# linear map of the layer's input makes a row $g$, and an activation turns that into a factor $a$ for each feature:
#
# $$
# \begin{aligned}
# s &= \frac{1}{\sqrt{\langle x^2 \rangle + \varepsilon}}, & n &= s\, x, \\
# a &= \operatorname{act}(g), & y &= (w\, n + b)\, a .
# \end{aligned}
# $$
#
# As before, $\langle \cdot \rangle$ is the mean of a row, and products of rows are elementwise. All heads share the
# weight $w$, and the bias $b$ is rarely used. Here $g$ is not a decay. Gated DeltaNet's activation is *swish*, also
# called SiLU, which is $g\, \sigma(g)$, where $\sigma$ is the sigmoid. KDA's is $\sigma(g)$ itself.
#
# Mamba-2 takes the steps in the other order: it gates first, and normalises $x\, a$. Its row also holds all the heads
# of a token, and may be cut into $G$ *groups*, each normalised alone and each with its own part of the weight. With a
# group for each GPU, a layer that is split across GPUs needs no exchange for its norm.

# %% tags=["figure"]
lab.draw_flow(
    "Gated DeltaNet normalises and then gates; Mamba-2 gates and then normalises",
    [
        [lab.Step("Gated DeltaNet", 0, 3, 3), lab.Step("act", 3.3, 4.7, 1, {4: "g"})]
        + [lab.Step("Mamba-2", 5.3, 8.3, 3), lab.Step("act", 8.6, 10, 1, {9.3: "g"})],
        [lab.Step("norm, w and b", 0, 3, 1, {1.5: "x"}), lab.Step("multiply", 5.3, 10, 1, {6.8: "x", 9.3: "a"})],
        [
            lab.Step("multiply", 0, 4.7, 1, {1.5: "", 4: "a"}),
            lab.Step("norm by groups, w and b", 5.3, 10, 1, {7.6: ""}),
        ],
        [lab.Step("the last linear map", 0, 4.7, None, {2.3: "y"})]
        + [lab.Step("the last linear map", 5.3, 10, None, {7.6: "y"})],
    ],
)

# %% [markdown]
# ## Derivation
#
# Both orders are made of the same two steps, so we need each step's backward only once.
#
# **The gate** multiplies some row $u$ by $a$. If the gradient of the product $p = u\, a$ is $dp$, then $du = a\, dp$,
# and $dg = a'\, u\, dp$, where $a'$ is the activation's slope. From $\sigma' = \sigma\, (1 - \sigma)$ and the product
# rule,
#
# $$
# a' = \sigma\, (1 - \sigma) \quad \text{for the sigmoid},
# \qquad a' = \sigma + a\, (1 - \sigma) \quad \text{for swish} .
# $$
#
# Either way, one exponential gives both $a$ and $a'$.

# %%
x, g, dy = (lab.randn(5, 8, dtype=torch.float64).requires_grad_() for _ in range(3))
sigma = g.sigmoid()
a = g * sigma
slope = sigma + a * (1 - sigma)
lab.assert_close(sigma * (1 - sigma), torch.autograd.grad(g.sigmoid().sum(), g)[0])
lab.assert_close(slope, torch.autograd.grad(nn.functional.silu(g).sum(), g)[0])

# %% [markdown]
# **The norm** takes some row $r$ to $z = w\, n + b$. We [derived](02_normalisation.py#The-backward-pass) its backward:
# with $dn = w\, dz$,
#
# $$
# dr = s \left(dn - n \langle n\, dn \rangle\right),
# \qquad dw = \sum_\text{rows} n\, dz, \qquad db = \sum_\text{rows} dz .
# $$
#
# It remains to join the two, last step first.
#
# | Order | The norm's $r$ | Its $dz$ | $dx$ | $dg$ |
# |---|---|---|---|---|
# | Norm, then gate | $x$ | $a\, dy$ | $dr$ | $a'\, z\, dy$ |
# | Gate, then norm | $x\, a$ | $dy$ | $a\, dr$ | $a'\, x\, dr$ |

# %%
w, b = (lab.randn(8, dtype=torch.float64).requires_grad_() for _ in range(2))
for gate_first in (False, True):
    r, dz = (x * a, dy) if gate_first else (x, a * dy)
    s = (r.square().mean(-1, keepdim=True) + 0.1).rsqrt()
    n, dn = s * r, w * dz
    z, dr = w * n + b, s * (dn - n * (n * dn).mean(-1, keepdim=True))
    y, dx, dg = (z, a * dr, slope * x * dr) if gate_first else (z * a, dr, slope * z * dy)
    expected = torch.autograd.grad(y, (x, g, w, b), dy, retain_graph=True)
    for ours, autograds in zip((dx, dg, (n * dz).sum(0), dz.sum(0)), expected, strict=True):
        lab.assert_close(ours, autograds)

# %% [markdown]
# ## Reference
#
# The arguments are fla's, and the last two are those of Mamba's own library. To norm by groups, we give the groups an
# axis. fla can also add a `residual` to $x$ first, and with `prenorm` return that sum, in the dtype that our
# [other fused norm's](03_add_norm_forward.py#Reference) `residual_dtype` gives it.


# %% tags=["api"] module="layers.gated_norm"
def rms_norm_gated_ref(
    x: Tensor,
    g: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    activation: str = "swish",
    residual: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    eps: float = 1e-6,
    *,
    group_size: int | None = None,
    norm_before_gate: bool = True,
) -> Any:
    """`rms_norm_gated` in plain PyTorch."""
    wide = accumulator_dtype(x.dtype)
    total = x.to(wide) if residual is None else x.to(wide) + residual.to(wide)
    a = g.to(wide).sigmoid() if activation == "sigmoid" else nn.functional.silu(g.to(wide))
    r = total if norm_before_gate else total * a
    groups = r if group_size is None else r.unflatten(-1, (x.shape[-1] // group_size, group_size))
    z = norm_ref(groups, r.new_ones(()), None, eps, rms=True).reshape(x.shape)
    z = z if weight is None else z * weight
    z = z if bias is None else z + bias
    y = (z * a if norm_before_gate else z).to(x.dtype)
    return (y, total.to(residual_dtype(x, residual, residual_in_fp32), copy=True)) if prenorm else y


# %% [markdown]
# ## The cost
#
# The forward reads $x$ and $g$, and writes $y$. The backward reads $x$, $g$ and $dy$, and writes $dx$ and $dg$. That is
# eight passes. We hold only the inputs for the backward, since $s$, $n$ and $a$ can be made again from rows that it
# must read anyway. They take a few dozen instructions for each element, and an H100 has time for about a hundred while
# the backward moves that element's ten bytes. So the kernel is memory-bound. For 32,768 tokens with 32 heads of 128, in
# 16 bits:

# %%
one_pass = 32768 * 32 * 128 * 2 / lab.recorded("squared_relu_speed").machine.bytes_per_second
print(f"The floor is {8 * one_pass * 1e3:.2f} ms. A copy of g in each direction would add {4 * one_pass * 1e3:.2f} ms.")

# %% [markdown]
# ## A first kernel
#
# Here is Gated DeltaNet's forward, with a program for each row, and a width that is a power of two.


# %%
@jit
def first_gated_norm_kernel(x_ptr, g_ptr, w_ptr, y_ptr, eps, D: tl.constexpr):
    d = tl.arange(0, D)
    at = tl.program_id(0).to(tl.int64) * D + d
    x = tl.load(x_ptr + at).to(tl.float32)
    g = tl.load(g_ptr + at).to(tl.float32)
    w = tl.load(w_ptr + d).to(tl.float32)
    s = 1 / tl.sqrt(tl.sum(x * x) / D + eps)
    tl.store(y_ptr + at, w * (s * x) * g * tl.sigmoid(g))


x, g, w = lab.randn(6, 16), lab.randn(6, 16), lab.randn(16)
y = torch.empty_like(x)
first_gated_norm_kernel[(6,)](x, g, w, y, 1e-6, D=16)
lab.assert_close(y, rms_norm_gated_ref(x, g, w, None))

# %% [markdown]
# It has two faults. A head of 128 features is only 256 bytes, too little work for a program, so rows should share a
# tile. And it needs a contiguous $g$.
#
# ## Reading the gate where it lies
#
# Like [the convolution's input](14_causal_conv.py#Reading-a-slice-in-place), $g$ may be a slice of a wide matmul's
# columns. A token's $H$ heads lie side by side, but the next token's begin a whole wide row later, a *stride* away.

# %% tags=["figure"]
lab.draw_boxes(
    "In a wide projection, a token's rows of g lie together, and the tokens are a stride apart",
    {
        "Memory, for two tokens with H = 2 heads": [
            part
            for t in range(2)
            for part in (lab.Boxes(["q", "k", "v"]), lab.Boxes([f"row {2 * t}", f"row {2 * t + 1}"], t, width=1.5))
        ],
        " ": [lab.Boxes([""], width=3), lab.Boxes(["stride"], 2, width=6)],
    },
)

# %% [markdown]
# A copy of such a tensor would turn eight passes into twelve. Instead we tell the kernel $H$ and the stride. Row $i$
# then belongs to token $\lfloor i / H \rfloor$, and is head $i \bmod H$ of it. $H$ is a `constexpr`, so the compiler
# turns that division into a shift or a multiplication. If all the rows are evenly spaced, as in a contiguous tensor or
# in Mamba-2's gate, we count each row as a token, and pass $H = 1$.
#
# The stride cannot be a `constexpr`, since in a view such as `g[:, -1]` it grows with the sequence's length, and each
# new length would compile again. To show the compiler that the rows are aligned for 16-byte loads, we pass it as a
# product: a constant `ALIGN`, of up to eight elements, times a number of `steps`.
#
# On the host, `reshape` does the hard part. It returns a view if the strides allow one, and otherwise a copy. We try it
# on a gate of three heads of 16, cut from a projection that is 192 wide.


# %% tags=["ops"] module="layers.gated_norm"
@jit
def gate_row(row: tl.tensor, steps: tl.tensor, ALIGN: tl.constexpr, H: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    return row // H * steps * ALIGN + row % H * WIDTH


class GateLayout(NamedTuple):
    steps: int
    ALIGN: int
    H: int


def locate_gate(g: Tensor) -> tuple[Tensor, GateLayout]:
    """`g` with a row for each token, which is a copy only if it must be."""
    rows, width = math.prod(g.shape[:-1]), g.shape[-1]
    if g.is_contiguous():
        H, stride = 1, width
    else:
        H = g.shape[-2] if g.ndim >= 4 and g.stride(-2) == width else 1  # with fewer axes, that one may be a length
        g = g.reshape(rows // H, H * width)
        g = g if g.stride(1) == 1 else g.contiguous()
        stride = g.stride(0)
    ALIGN = math.gcd(stride, 8)
    return g, GateLayout(stride // ALIGN, ALIGN, H)


# %%
projection = lab.randn(2, 5, 4 * 3 * 16)
g = projection[..., -3 * 16 :].view(2, 5, 3, 16)
located, layout = locate_gate(g)
assert located.data_ptr() == g.data_ptr()
print(layout)

# %% [markdown]
# ## Takeaways
#
# - Two steps in either order need each step's backward only once.
# - A copy before a kernel can cost as much as the kernel. To read a view in place, pass its strides, and tell the
#   compiler what they are multiples of.
#
# ## Exercises
#
# **1.** Write the backward of the first kernel, with a program for each row, and with $w$ frozen. The tensors are
# `[T, D]`, where $D$ is a power of two. All are contiguous but `g`, whose rows are `stride` apart. Store $dx$ and $dg$.


# %%
# The checker of exercise 1. Run it before the cell below.
@lab.exercise(hint="Follow the table's first row. It takes two sums along the row. Only g has the stride.")
def gated_norm_by_rows(kernel):
    x, wide, w = lab.randn(5, 16).requires_grad_(), lab.randn(5, 40).requires_grad_(), lab.randn(16)
    g, dy, dx, dg = wide[:, 8:24], lab.randn(5, 16), lab.unwritten(5, 16), lab.unwritten(5, 16)
    kernel[(5,)](x, g, w, dy, dx, dg, 0.1, g.stride(0), D=16)
    expected = torch.autograd.grad(rms_norm_gated_ref(x, g, w, None, eps=0.1), (x, g), dy)
    lab.assert_close(dx, expected[0], name="dx")
    lab.assert_close(dg, expected[1], name="dg")


# %% tags=["exercise"]
@jit
def my_row_backward_kernel(x_ptr, g_ptr, w_ptr, dy_ptr, dx_ptr, dg_ptr, eps, stride, D: tl.constexpr):
    t, d = tl.program_id(0).to(tl.int64), tl.arange(0, D)
    # Load the rows. Make s, n, a and the slope again. Store dx and dg.


gated_norm_by_rows.attempt(my_row_backward_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# One sum gives $s$, and one $\langle n\, dn \rangle$. With no $dw$ to sum over the rows, it needs no loop.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 1, in code
@jit
def row_backward_kernel(x_ptr, g_ptr, w_ptr, dy_ptr, dx_ptr, dg_ptr, eps, stride, D: tl.constexpr):
    t, d = tl.program_id(0).to(tl.int64), tl.arange(0, D)
    x, dy = tl.load(x_ptr + t * D + d), tl.load(dy_ptr + t * D + d)
    g, w = tl.load(g_ptr + t * stride + d), tl.load(w_ptr + d)
    s, sigma = 1 / tl.sqrt(tl.sum(x * x) / D + eps), tl.sigmoid(g)
    n, a = s * x, g * sigma
    dn = w * a * dy
    tl.store(dx_ptr + t * D + d, s * (dn - n * tl.sum(n * dn) / D))
    tl.store(dg_ptr + t * D + d, (sigma + a * (1 - sigma)) * w * n * dy)


gated_norm_by_rows.verify(row_backward_kernel)

# %% [markdown]
# ## Sources
#
# - The reference's arguments are those of `fla/modules/norm/fused_norm_gate.py` in
#   [fla](https://github.com/fla-org/flash-linear-attention), whose layers show which model takes which activation.
# - `group_size` and `norm_before_gate` are from Mamba's
#   [gated norm](https://github.com/state-spaces/mamba/blob/main/mamba_ssm/ops/triton/layernorm_gated.py). Its
#   [Mamba-2 layer](https://github.com/state-spaces/mamba/blob/main/mamba_ssm/modules/mamba2.py) splits the gate from
#   one wide projection.
# - [The Systems](https://tridao.me/blog/2024/mamba2-part4-systems/), the last of four posts on Mamba-2, gives the
#   reason for the groups.
