# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Normalisation
#
# **Needs:** [The l2 norm](../1_triton/07_l2_norm.py).
#
# A deep model keeps its numbers in a steady range by *normalising* each token's features before a layer reads them.
# GPT-2 and RWKV-7 use *layer norm*, while Llama, Mamba-2 and Qwen3-Next use *RMS norm*.
#
# Both are row reductions. This chapter derives their backward pass, and writes both directions as functions on a tile.
# It also meets a problem that every operator with a parameter has: all the tokens add to the same gradient. The
# [next chapter](03_add_norm_forward.py) puts these parts into the kernel that ships.

# %%
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fla_book import lab
from fla_book.ops.common.reductions import sum_rows
from fla_book.runtime import Call, accumulator, accumulator_dtype, cdiv, count_sms, jit, next_power_of_2, operator

# %% [markdown]
# ## The problem
#
# Take one token's row $r$ of $D$ features, and write $\langle r \rangle$ for the mean of a row. Layer norm subtracts
# the mean, and divides by the standard deviation:
#
# $$
# \begin{aligned}
# c &= r - \langle r \rangle, & s &= \frac{1}{\sqrt{\langle c^2 \rangle + \varepsilon}}, \\
# n &= s\, c, & y &= w\, n + b .
# \end{aligned}
# $$
#
# Products of rows are elementwise. These letters are values here, not indices: $c$ is the centred row, $s$ is one over
# its standard deviation, and $n$ is the normalised row. The small $\varepsilon$ keeps $s$ finite. The *weight* $w$ and
# the *bias* $b$ are learned rows, shared by all tokens.
#
# RMS norm, named for the root mean square, skips the first step and takes $c = r$. Apart from $w$ and $b$, it is then
# the l2 norm with a mean in place of the sum.

# %% tags=["figure"]
lab.draw_boxes(
    "A row of four numbers, centred and then scaled",
    {
        "r, whose mean is 5": [lab.Boxes([3, 7, 7, 3], 0, width=2)],
        "c, whose mean square is 4, so that s = 1/2": [lab.Boxes(["−2", 2, 2, "−2"], 1, width=2)],
        "n, with mean 0 and mean square 1": [lab.Boxes(["−1", 1, 1, "−1"], 2, width=2)],
    },
)

# %% [markdown]
# The reference is those four formulas.


# %% tags=["ops"] module="common.norms"
def norm_ref(r: Tensor, w: Tensor, b: Tensor | None, eps: float, rms: bool) -> Tensor:
    c = r if rms else r - r.mean(-1, keepdim=True)
    n = c * (c.square().mean(-1, keepdim=True) + eps).rsqrt()
    return w * n if b is None else w * n + b


# %%
r, w, b = (lab.randn(*shape, dtype=torch.float64).requires_grad_() for shape in [(5, 8), (8,), (8,)])
lab.assert_close(norm_ref(r, w, b, 0.1, rms=False), torch.nn.functional.layer_norm(r, (8,), w, b, 0.1))
lab.assert_close(norm_ref(r, w, None, 0.1, rms=True), torch.nn.functional.rms_norm(r, (8,), w, 0.1))

# %% [markdown]
# ## The backward pass
#
# We undo the steps from last to first.
#
# **Weight and bias.** From $y = w\, n + b$ we get $dn = w\, dy$. Every token uses the same $w$ and $b$, so their
# gradients add up over the tokens:
#
# $$
# dw_d = \sum_t n_{td}\, dy_{td}, \qquad db_d = \sum_t dy_{td} .
# $$
#
# **Scaling.** From here on we look at one token. The step $n = s\, c$ is the l2 norm's, whose backward
# [we have derived](../1_triton/07_l2_norm.py#The-backward-pass). There we found $dx = s\, (dy - y \sum_i y_i\, dy_i)$.
# Here the mean under the root divides the slope of $s$ by $D$, so that sum becomes a mean too:
#
# $$
# dc = s \left(dn - n \langle n\, dn \rangle\right) .
# $$
#
# Multiplying $c$ by a positive number hardly changes $n$, so the gradient loses its part along $n$. For RMS norm we are
# done, as $dr = dc$.

# %%
dy = lab.randn(5, 8, dtype=torch.float64)
dr, dw, db = torch.autograd.grad(norm_ref(r, w, b, 0.1, rms=True), (r, w, b), dy)

s = (r.square().mean(-1, keepdim=True) + 0.1).rsqrt()
n, dn = s * r, w * dy
lab.assert_close(dw, (n * dy).sum(0))
lab.assert_close(db, dy.sum(0))
lab.assert_close(dr, s * (dn - n * (n * dn).mean(-1, keepdim=True)))

# %% [markdown]
# **Centring.** The step $c = r - \langle r \rangle$ is linear. Its matrix has $1 - 1/D$ on the diagonal and $-1/D$
# elsewhere, so it is its own transpose, and $dr = dc - \langle dc \rangle$. Averaging our formula gives
# $\langle dc \rangle = s \langle dn \rangle - s \langle n \rangle \langle n\, dn \rangle$, and the last term vanishes,
# since a centred row has $\langle n \rangle = 0$. For layer norm, then,
#
# $$
# dr = s \left(dn - n \langle n\, dn \rangle - \langle dn \rangle\right) .
# $$

# %%
(dr,) = torch.autograd.grad(norm_ref(r, w, b, 0.1, rms=False), r, dy)

c = r - r.mean(-1, keepdim=True)
s = (c.square().mean(-1, keepdim=True) + 0.1).rsqrt()
n = s * c
lab.assert_close(dr, s * (dn - n * (n * dn).mean(-1, keepdim=True) - dn.mean(-1, keepdim=True)))

# %% [markdown]
# ## A row in registers
#
# As for [the l2 norm](../1_triton/07_l2_norm.py#The-kernel), we make the tile as wide as the row, and load it once.
# Layer norm takes two sums in turn, but both read registers. So we reach the floor: two passes forward, and three
# backward.
#
# It also lets us compute the variance the safe way. The shortcut $\langle r^2 \rangle - \langle r \rangle^2$ needs only
# one look at the row, but when the mean is large it subtracts two nearly equal numbers, and keeps only their rounding.

# %%
r = 10_000 + torch.tensor([-1.0, 0, 2, -1])
print("The shortcut gives", (r.square().mean() - r.mean().square()).item())
print("Centring first gives", (r - r.mean()).square().mean().item())

# %% [markdown]
# Here is the forward, for a tile of `BT` rows and `BD` columns. The columns beyond $D$ are padding, which `in_row`
# marks off, and which the caller has loaded as zeros. Centring would spoil those zeros, so we put them back. The
# function also returns the mean and $s$, for the backward pass to use.


# %% tags=["ops"] module="common.norms"
@jit
def row_mean(tile: tl.tensor, D: tl.constexpr) -> tl.tensor:
    return tl.sum(tile, axis=1, keep_dims=True) / D


@jit
def normalise(
    r: tl.tensor, in_row: tl.tensor, eps: tl.tensor, D: tl.constexpr, RMS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    mean = tl.zeros([r.shape[0], 1], r.dtype) if RMS else row_mean(r, D)
    c = tl.where(in_row, r - mean, 0)
    s = 1 / tl.sqrt(row_mean(c * c, D) + eps.to(r.dtype))
    return s * c, mean, s


# %% [markdown]
# The backward is our last formula. It needs zeros in the padding of both `n` and `dn`.


# %% tags=["ops"] module="common.norms"
@jit
def normalise_backward(n: tl.tensor, dn: tl.tensor, s: tl.tensor, D: tl.constexpr, RMS: tl.constexpr) -> tl.tensor:
    dr = dn - n * row_mean(n * dn, D)
    if not RMS:
        dr -= row_mean(dn, D)
    return s * dr


# %% [markdown]
# ## The gradient of a parameter
#
# That leaves $dw$, a sum over all the tokens, which belong to different programs. The quick answer is `tl.atomic_add`,
# with which every program can safely add its share to one buffer. But the programs arrive in a different order on each
# run, and floating-point addition depends on the order:

# %%
shares = torch.randn(1000, generator=torch.Generator().manual_seed(0))
orders = [shares, shares.flip(0), shares.roll(500)]
print([f"{sum(order):.7f}" for order in orders])

# %% [markdown]
# Training amplifies such differences, until two runs from one seed no longer agree, and a rare failure cannot be
# replayed. So we fix the order, in two stages.
#
# 1. Launch a modest number of programs, $P$. Each works through every $P$-th tile of rows, and keeps its own sum in
#    registers. At the end it stores that *partial sum* as one row of a $P \times D$ buffer.
# 2. A second kernel adds up the $P$ rows.

# %% tags=["figure"]
lab.draw_boxes(
    "Three programs take turns at eight tiles; their three partial sums are then added",
    {
        "Tiles of rows, dealt out to P = 3 programs": [lab.Boxes([i], i % 3) for i in range(8)],
        "Their partial sums": [
            lab.Boxes([label], p, width=8 / 3) for p, label in enumerate(["0 + 3 + 6", "1 + 4 + 7", "2 + 5"])
        ],
        "The second kernel": [lab.Boxes(["dw"], 3, width=8)],
    },
)

# %% [markdown]
# $P$ should be just large enough to keep the GPU busy. With a program for every row, the buffer would cost four more
# passes, as it is `float32` and is written and read. With a few programs for each SM, it costs next to nothing. $P$
# then depends on the GPU, so the bits are the same on every run, but not on every kind of GPU. A program ends with
# `store_partial`, which collapses its tile of sums to one row, and does nothing if the gradient is not wanted.


# %% tags=["ops"] module="common.reductions"
@jit
def store_partial(partials_ptr: tl.tensor, sums: tl.tensor, d: tl.tensor, D: tl.constexpr) -> None:
    if partials_ptr is not None:
        row = tl.program_id(0).to(tl.int64)
        tl.store(partials_ptr + row * D + d, tl.sum(sums, axis=0, keep_dims=True), mask=d < D)


def count_programs(x: Tensor, tiles: int, per_sm: int) -> int:
    return min(tiles, per_sm * count_sms(x))


# %% [markdown]
# The second stage is `sum_rows` from the [global sum](../1_triton/05_global_cumsum.py), which adds up a run of rows.
# Its programs take narrow blocks of columns, so that there are enough of them. The total is rounded to the parameter's
# dtype only as it is stored. Every operator of this part that sums a parameter's gradient in a kernel uses this same
# function.


# %% tags=["ops"] module="common.reductions"
@jit(do_not_specialize=["P"])
def sum_partials_kernel(
    partials_ptr: tl.tensor, total_ptr: tl.tensor, P: tl.int64, D: tl.constexpr, BD: tl.constexpr, ACC: tl.constexpr
) -> None:
    d = tl.program_id(0).to(tl.int64) * BD + tl.arange(0, BD)
    tl.store(total_ptr + d, sum_rows(partials_ptr, 0, P, d, D, 4096 // BD, ACC), mask=d < D)


def sum_partials(partials: Tensor, total: Tensor) -> Tensor:
    """Write the sum of `[P, D]` partial sums to the `[D]` tensor `total`, with the same bits on every run."""
    P, D = partials.shape
    BD = min(max(16, next_power_of_2(D) // 32), 128)
    sum_partials_kernel[(cdiv(D, BD),)](partials, total, P, D, BD, accumulator(partials.dtype))
    return total


# %% [markdown]
# ## Choosing the tile
#
# The row fixes the tile's width. Narrow rows again share a tile of 1,024 elements. Three choices remain, and all three
# aim to keep enough bytes in flight from HBM.
#
# - **Warps.** The backward holds about six values for each element, so a wide row needs many threads, or its registers
#   spill.
# - **Stages.** A program that loads a row, sums it and stores it leaves HBM idle while it sums.
#   [Software pipelining](../1_triton/04_local_cumsum.py), with a larger `num_stages`, requests the next rows meanwhile.
#   They wait in shared memory, the SM's own SRAM, of which we allow them 48 KB, so that the kernel also fits on smaller
#   GPUs.
# - **Programs.** The backward should launch as many as fit on an SM at once, for the highest occupancy. Any
#   more must wait for a turn, and then run with the GPU half empty.
#
# The table `TILES` below holds the best choices for each size of tile, which we found by timing the next two chapters'
# kernels on an H100. It ends at `WIDEST`, the widest row that [the l2 norm](../1_triton/07_l2_norm.py) takes too.
#
# A width of 5,120 needs a tile of 8,192, so three eighths of it is padding. That costs less than it seems. Masked
# elements move no bytes. And since $D$ is a `constexpr`, the compiler can tell which registers would hold nothing but
# padding, and drops them.


# %% tags=["ops"] module="common.norms"
PREFETCH_BYTES = 48 * 1024

# Elements in a tile; warps forward; then warps, stages and programs for each SM backward.
TILES = (
    (1024, 4, 4, 3, 3),
    (2048, 4, 2, 3, 2),
    (4096, 8, 8, 3, 1),
    (8192, 8, 8, 1, 1),
    (16384, 16, 16, 1, 1),
)


class Tile(NamedTuple):
    BT: int
    BD: int
    forward_warps: int
    backward_warps: int
    stages: int
    per_sm: int


def choose_tile(D: int, bytes_per_element: int = 1) -> Tile:
    """`bytes_per_element` counts all the tensors that the backward reads."""
    BD = next_power_of_2(D)
    size, forward_warps, backward_warps, stages, programs = next(row for row in TILES if row[0] >= BD)
    stages = min(stages, 1 + PREFETCH_BYTES // (size * bytes_per_element))
    return Tile(size // BD, BD, forward_warps, backward_warps, stages, programs)


# %% [markdown]
# ## A simple norm
#
# To see the parts at work, here is a norm with nothing fused and no bias. Its tiles are single rows. Its backward
# kernel loops over its share of them, in steps of `tl.num_programs(0)`, which is $P$, and recomputes $n$ and $s$.


# %% tags=["checks"] module="common.norms"
@jit
def simple_norm_kernel(
    r_ptr: tl.tensor,
    w_ptr: tl.tensor,
    y_ptr: tl.tensor,
    eps: tl.float64,
    D: tl.constexpr,
    BD: tl.constexpr,
    RMS: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    t, d = tl.program_id(0).to(tl.int64), tl.arange(0, BD)[None, :]
    r = tl.load(r_ptr + t * D + d, mask=d < D, other=0).to(ACC)
    n, _, _ = normalise(r, d < D, eps, D, RMS)
    tl.store(y_ptr + t * D + d, n * tl.load(w_ptr + d, mask=d < D).to(ACC), mask=d < D)


@jit
def simple_norm_backward_kernel(
    r_ptr: tl.tensor,
    w_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    dr_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    eps: tl.float64,
    T: tl.int64,
    D: tl.constexpr,
    BD: tl.constexpr,
    RMS: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    program, d = tl.program_id(0).to(tl.int64), tl.arange(0, BD)[None, :]
    w = tl.load(w_ptr + d, mask=d < D, other=0).to(ACC)
    dw = tl.zeros([1, BD], ACC)
    for t in range(program, T, tl.num_programs(0)):
        r = tl.load(r_ptr + t * D + d, mask=d < D, other=0).to(ACC)
        dy = tl.load(dy_ptr + t * D + d, mask=d < D, other=0).to(ACC)
        n, _, s = normalise(r, d < D, eps, D, RMS)
        dw += n * dy
        tl.store(dr_ptr + t * D + d, normalise_backward(n, w * dy, s, D, RMS), mask=d < D)
    store_partial(partials_ptr, dw, d, D)


# %% [markdown]
# The host side follows the usual pattern, with a buffer for the partial sums.


# %% tags=["checks"] module="common.norms"
@operator
def simple_norm(r: Tensor, w: Tensor, eps: float, rms: bool) -> Tensor:
    y, (T, D) = torch.empty_like(r), r.shape
    simple_norm_kernel[(T,)](r, w, y, eps, D, next_power_of_2(D), rms, accumulator(r.dtype))
    return y


@simple_norm.backward(saving=["r", "w"])
def simple_norm_gradients(call: Call, dy: Tensor) -> dict[str, Tensor]:
    r, (T, D) = call.r, dy.shape
    P = count_programs(r, T, per_sm=4)
    dr, partials = torch.empty_like(r), r.new_empty(P, D, dtype=accumulator_dtype(r.dtype))
    sizes = T, D, next_power_of_2(D), call.rms, accumulator(r.dtype)
    simple_norm_backward_kernel[(P,)](r, call.w, dy.contiguous(), dr, partials, call.eps, *sizes)
    return {"r": dr, "w": sum_partials(partials, torch.empty_like(call.w))}


# %% [markdown]
# ## Checks
#
# The cases have padding, more rows than programs, and rows that are far from zero, where the shortcut for the variance
# would fail. They use a large $\varepsilon$, since a tiny one could be added in the wrong place without showing.


# %% tags=["checks"] module="common.norms"
def norm_without_bias(r: Tensor, w: Tensor, eps: float, rms: bool) -> Tensor:
    return norm_ref(r, w, None, eps, rms)


@lab.check(
    lab.case(T=11, D=100, rms=False),
    lab.case(T=11, D=100, rms=True),
    lab.case(T=3, D=64, rms=False, offset=100),
    lab.case(T=3, D=300, rms=False, dtype=torch.bfloat16),
    lab.full_size(T=8192, D=3000, rms=False),
)
def simple_norm_matches_reference(
    T: int, D: int, rms: bool, offset: float = 0, dtype: torch.dtype = torch.float32
) -> None:
    r, w = offset + lab.randn(T, D, dtype=dtype), lab.randn(D, dtype=dtype)
    lab.assert_matches_reference(simple_norm, norm_without_bias, r=r, w=w, eps=0.1, rms=rms)


@lab.check(lab.case(rms=False), lab.case(rms=True))
def simple_norm_passes_gradcheck(rms: bool) -> None:
    r, w = lab.randn(6, 5, dtype=torch.float64), lab.randn(5, dtype=torch.float64)
    lab.assert_gradcheck(simple_norm, r=r, w=w, eps=0.1, rms=rms)


@lab.check(lab.case(P=0, D=3), lab.case(P=300, D=20), lab.full_size(P=1056, D=5120), lab.full_size(P=9, D=300_000))
def partial_sums_add_up(P: int, D: int) -> None:
    partials = lab.randn(P, D)
    lab.assert_close(sum_partials(partials, lab.randn(D)), partials.double().sum(0), dtype=torch.float32)


# %%
lab.run(simple_norm_matches_reference, simple_norm_passes_gradcheck, partial_sums_add_up)

# %% [markdown]
# A tempting mistake is to treat $s$ as a constant, and so lose the term $n \langle n\, dn \rangle$. With random inputs
# that term is only $1 / \sqrt{D}$ of the gradient, so on a wide row a tolerance of a few percent would pass it.


# %%
def norm_with_constant_s(r, w, eps, rms):
    return w * r * (r.detach().square().mean(-1, keepdim=True) + eps).rsqrt()


with lab.rejected():
    r, w = lab.randn(64, 4096), lab.randn(4096)
    lab.assert_matches_reference(norm_with_constant_s, norm_without_bias, r=r, w=w, eps=0.1, rms=True)

# %% [markdown]
# ## Takeaways
#
# - A norm's backward removes from the gradient whatever the norm ignores: its part along $n$, and for layer norm its
#   mean.
# - A row fits in registers, so it is read once, and the variance can be computed without cancellation.
# - Sum a parameter's gradient in two stages, in a fixed order, and it has the same bits on every run.
#
# ## Exercises
#
# **1.** Without computing anything, say what $\sum_d dr_d$ is for one token of a layer norm.
#
# <details markdown="1">
# <summary>Solution</summary>
#
# It is the slope of the loss as the same number is added to every feature. Centring removes that number, so the sum is
# zero.
#
# </details>

# %% tags=["solution"]
# The solution to exercise 1, in code
r, w = lab.randn(2, 50, dtype=torch.float64).requires_grad_(), lab.randn(50, dtype=torch.float64)
(dr,) = torch.autograd.grad(simple_norm(r, w, 1e-5, False), r, torch.randn_like(r))
assert dr.sum(-1).abs().max() < 1e-12

# %% [markdown]
# **2.** The backward needs $n$, and the next layer saves $y$ anyway. Could we recover $n$ from $y$, and free $r$?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# In principle $n = (y - b) / w$. But $y$ has been rounded, and dividing by a small $w$ magnifies that error. Where $w$
# is zero, $n$ is lost altogether, although $dw$ still needs it.
#
# </details>
#
# **3.** Suppose that only $w$ and $b$ of a layer norm are trained. Write the first stage of their gradients, with only
# `tl.*` calls. `r` and `dy` are `[T, D]`, and a tile is `BT` whole rows. The grid has $P$ programs, which take turns at
# the tiles. Each stores one row of `dw` and one of `db`, which are `[P, D]`.


# %%
# The checker of exercise 3. Run it before the cell below.
@lab.exercise(hint="Centring spoils the zeros in the padding. And a program with no tile still owes a row.")
def parameter_gradients(kernel):
    D, P = 20, 3
    for T in (27, 5):
        r, dy, dw, db = 2 + lab.randn(T, D), lab.randn(T, D), lab.unwritten(P, D), lab.unwritten(P, D)
        kernel[(P,)](r, dy, dw, db, 0.1, T, D, BT=4, BD=32)
        n = torch.nn.functional.layer_norm(r, (D,), eps=0.1)
        lab.assert_close(db.sum(0), dy.sum(0), name="db")
        lab.assert_close(dw.sum(0), (n * dy).sum(0), name="dw")


# %% tags=["exercise"]
@jit
def my_parameters_kernel(r_ptr, dy_ptr, dw_ptr, db_ptr, eps, T, D, BT: tl.constexpr, BD: tl.constexpr):
    program, d = tl.program_id(0).to(tl.int64), tl.arange(0, BD)[None, :]
    # Start two tiles of sums at zero.
    # For each of this program's tiles: load r and dy, make n, and add to the sums.
    # Collapse each tile of sums to a row, and store it.


parameter_gradients.attempt(my_parameters_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# The sums stay as tiles until the end, so the loop never adds across its rows. Rows beyond $T$ add nothing, since their
# $dy$ loads as zero.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 3, in code
@jit
def parameters_kernel(r_ptr, dy_ptr, dw_ptr, db_ptr, eps, T, D, BT: tl.constexpr, BD: tl.constexpr):
    program, d = tl.program_id(0).to(tl.int64), tl.arange(0, BD)[None, :]
    dw, db = tl.zeros([BT, BD], tl.float32), tl.zeros([BT, BD], tl.float32)
    for start in range(program * BT, T, tl.num_programs(0) * BT):
        t = start + tl.arange(0, BT)[:, None]
        at, inside = t * D + d, (t < T) & (d < D)
        r, dy = tl.load(r_ptr + at, mask=inside, other=0), tl.load(dy_ptr + at, mask=inside, other=0)
        c = tl.where(d < D, r - tl.sum(r, axis=1, keep_dims=True) / D, 0)
        dw += c / tl.sqrt(tl.sum(c * c, axis=1, keep_dims=True) / D + eps) * dy
        db += dy
    tl.store(dw_ptr + program * D + d, tl.sum(dw, axis=0, keep_dims=True), mask=d < D)
    tl.store(db_ptr + program * D + d, tl.sum(db, axis=0, keep_dims=True), mask=d < D)


parameter_gradients.verify(parameters_kernel)

# %% [markdown]
# ## Sources
#
# - RMS norm is from Zhang and Sennrich, *Root Mean Square Layer Normalization*. The
#   [code of that paper](https://github.com/bzhangGo/rmsnorm) compares it with layer norm, which is from Ba, Kiros and
#   Hinton, *Layer Normalization*.
# - Triton's [layer norm tutorial](https://github.com/triton-lang/triton/blob/main/python/tutorials/05-layer-norm.py)
#   also sums $dw$ in two stages. Its programs share the rows of partial sums under locks, so their order is not fixed.
