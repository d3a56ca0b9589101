# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # A DPLR chunk in Triton
#
# **Needs:** [The UT transform](../3_delta_rules/02_ut_transform.py);
# [Two readers and two writers](03_dplr_weights.py).
#
# [The first kernel](03_dplr_weights.py#A-first-kernel) took `float32`, and bounded decays. Here we write the helpers
# for one that takes 16-bit inputs and any decay. They load the stacks, multiply them, and make $W$ and $X$.
# [The next chapter](05_dplr_rule.py) puts them together.

# %%
import math
from typing import Any

import torch
import triton.language as tl

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP16, FP32
from fla_book.ops.common.numerics import matmul
from fla_book.ops.recurrences.chunks import Rows, chunk_rows, load_rows
from fla_book.ops.recurrences.decay import clamp_decay
from fla_book.ops.recurrences.dplr.weights import weights_by_definition
from fla_book.ops.recurrences.halves import beside, crosses, is_reader, serves
from fla_book.ops.recurrences.triangular.inverse import invert
from fla_book.runtime import jit

# %% [markdown]
# ## Loading a stack
#
# The two halves of a stack come from two tensors. A tile of pointers may point anywhere, so we choose the tensor row by
# row, and one load brings in both halves. If a pointer is `None`, its half loads as zeros and is not stored. Pointers
# to different dtypes cannot share a tile, so then each half goes alone. The output's scale belongs to $q$, so
# `scale_queries` multiplies only the bottom half. `Rows` says where
# [a chunk's rows](../2_linear_attention/04_linear_attention.py#A-chunk's-rows) begin, how far each is from the first,
# and which are inside the sequence.


# %% tags=["ops"] module="recurrences.dplr.stacks"
@jit
def stack_index(C: tl.constexpr) -> Any:
    """For each row of a stack: its token, and whether it is in the top half."""
    row = tl.arange(0, 2 * C)
    return row % C, row < C


@jit
def stack_rows(start: tl.tensor, stop: tl.tensor, h: tl.tensor, H: tl.constexpr, C: tl.constexpr) -> Rows:
    """`chunk_rows`, twice over."""
    t, _ = stack_index(C)
    return Rows(start * H + h, t.to(tl.int64) * H, t < tl.minimum(stop - start, C).to(tl.int32))


@jit
def locate_stack(top_ptr: tl.tensor, bottom_ptr: tl.tensor, rows: Rows, i: tl.tensor, WIDTH: tl.constexpr) -> Any:
    place, apart, live = rows
    _, top = stack_index(apart.shape[0] // 2)
    if top_ptr is None:
        ptrs, live = bottom_ptr + i[None, :], live & ~top
    elif bottom_ptr is None:
        ptrs, live = top_ptr + i[None, :], live & top
    else:  # with `i` added after the choice, Triton 3.9 would move one element at a time
        ptrs = tl.where(top[:, None], top_ptr + i[None, :], bottom_ptr + i[None, :])
    return ptrs + place * WIDTH + apart[:, None] * WIDTH, live[:, None] & (i < WIDTH)


@jit
def load_stack(top_ptr: tl.tensor, bottom_ptr: tl.tensor, rows: Rows, i: tl.tensor, WIDTH: tl.constexpr) -> Any:
    if top_ptr is not None and bottom_ptr is not None and top_ptr.dtype != bottom_ptr.dtype:
        tile = load_stack(top_ptr, None, rows, i, WIDTH) + load_stack(None, bottom_ptr, rows, i, WIDTH)
    else:
        ptrs, inside = locate_stack(top_ptr, bottom_ptr, rows, i, WIDTH)
        tile = tl.load(ptrs, mask=inside, other=0)
    return tile


@jit
def store_stack(
    top_ptr: tl.tensor, bottom_ptr: tl.tensor, rows: Rows, i: tl.tensor, WIDTH: tl.constexpr, tile: tl.tensor
) -> None:
    if top_ptr is not None and bottom_ptr is not None and top_ptr.dtype != bottom_ptr.dtype:
        store_stack(top_ptr, None, rows, i, WIDTH, tile)
        store_stack(None, bottom_ptr, rows, i, WIDTH, tile)
    elif top_ptr is not None or bottom_ptr is not None:
        ptrs, inside = locate_stack(top_ptr, bottom_ptr, rows, i, WIDTH)
        tl.store(ptrs, tile, mask=inside)


@jit
def scale_queries(stack: tl.tensor, scale: tl.tensor) -> tl.tensor:
    _, top = stack_index(stack.shape[0] // 2)
    return tl.where(top, 1, scale.to(stack.dtype))[:, None] * stack


# %% [markdown]
# ## Operands in parts
#
# With `float16` inputs, a matmul's operand needs 11 significant bits, and a wider range than `float16` has. That type
# ends at $e^{11}$, and the factors of one split alone may be larger.
# [Linear attention](../2_linear_attention/04_linear_attention.py#A-matmul-of-tiles) used tf32 for this. But `wgmma` can
# read a tile transposed only in a 16-bit type, and this rule uses most of its tiles both ways round. With tf32, the
# threads would spend their time turning them.
#
# So we cut such an operand into two `bfloat16` *parts*. The high part is its leading 8 bits, and the low part is the
# rest, rounded. Together they have 16 bits, and the range of `float32`. A product then has four terms, of which we can
# drop the one with both low parts. That is three matmuls for one, and none of them needs a tile turned.
#
# An operand is thus a tuple of tiles. For the other dtypes it has just one, unless `PRECISE` asks for two in
# `bfloat16`. Its length is known to the compiler, so the `if`s below cost nothing.


# %% tags=["ops"] module="recurrences.dplr.parts"
@jit
def in_parts(x: tl.tensor, DOT: tl.constexpr, PRECISE: tl.constexpr = False) -> Any:
    """`x` as an operand: a tuple of tiles that add up to it. `PRECISE` asks for two parts in bfloat16 as well."""
    if DOT == tl.float16 or (DOT == tl.bfloat16 and PRECISE):
        wide = x.to(tl.float32)
        high = (wide.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
        parts = high.to(tl.bfloat16), (wide - high).to(tl.bfloat16)
    else:
        parts = (x.to(DOT),)  # type: ignore[assignment]
    return parts


@jit
def multiply(a: tl.tuple, b: tl.tuple, onto: tl.tensor = None) -> tl.tensor:
    """`onto + a @ b`, for two operands in parts."""
    DOT: tl.constexpr = a[0].dtype
    total = matmul(a[0], b[0], DOT)
    if onto is not None:
        total += onto
    if len(a) == 2:
        total += matmul(a[1], b[0], DOT)
    if len(b) == 2:
        total += matmul(a[0], b[1], DOT)
    return total


# %% [markdown]
# Some things can be done to an operand part by part, so that it need not be cut again.


# %% tags=["ops"] module="recurrences.dplr.parts"
@jit
def transposed(x: tl.tuple) -> Any:
    return (x[0].T, x[1].T) if len(x) == 2 else (x[0].T,)


@jit
def merged(x: tl.tuple, y: tl.tuple) -> Any:
    """The sum of two operands, one of which is zero wherever the other is not."""
    return (x[0] + y[0], x[1] + y[1]) if len(x) == 2 else (x[0] + y[0],)


@jit
def masked(x: tl.tuple, ones: tl.tensor) -> Any:
    return (x[0] * ones, x[1] * ones) if len(x) == 2 else (x[0] * ones,)


# %% [markdown]
# ## The factors
#
# ### A quicker exponential
#
# These kernels take an exponential for every feature of every token. The GPU computes a power of two in one
# instruction, and $e^x = 2^{x / \ln 2}$. `tl.exp` spends several more instructions on getting results below $10^{-38}$
# right. We can let those be zero, so we write our own.


# %% tags=["ops"] module="common.numerics"
@jit
def quick_exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * 1.4426950408889634)  # 1 / ln 2


# %% [markdown]
# ### A zero that the compiler cannot see
#
# Our masks are triangles, so the compiler can tell that some of each thread's entries are always 0, or always 1. It
# makes those constants. The left operand of a `wgmma` can lie in registers. If two matmuls share it,
# [the assembler of Triton 3.6](../3_delta_rules/07_delta_gradients.py#When-the-compiler-is-wrong) may write such a
# constant only before the *second*. The first then multiplies whatever the register held. On an H100 that puts the
# decay's gradient off by 44%, while every check passes on the CPU.
#
# So no value in a left operand may be known at compile time. We make a zero from the grid's third axis. We never use
# that, so its size is 1, but the compiler cannot know. A right operand goes through shared memory, and is safe.


# %% tags=["ops"] module="recurrences.dplr.weights"
@jit
def hidden_zero() -> tl.tensor:
    return (tl.num_programs(2) - 1).to(tl.float32)


@jit
def only(mask: tl.tensor, x: tl.tensor) -> tl.tensor:
    """`x` where the mask is true, and zero elsewhere."""
    return tl.where(mask, x, hidden_zero())


# %% [markdown]
# ### Sums on the tensor cores
#
# [As for GLA](../2_linear_attention/08_gla.py#The-factors), we really do multiply $w$ by $F$ and $Z$. `span_sums` does
# that for any mask. With `beside`, the mask takes its layout from `layout`, an unused result of a matmul. `less` is
# taken from every entry: it is $\frac12$ for one split, and 0 by halves. Either way the entries are exact in 16 bits.
#
# `summands` is $w$ as an operand. With one split, an error in a decay does not fade with its path. So we never round
# $w$ to the 16-bit type of the inputs: if it is wider, it goes in two parts. In `stack_factors`, `t - top` is the last
# step that a reader has seen, since `top` counts as 1 for an $a$.
#
# The sum of all the decays, which is $\log \tau$, is a matmul with a column of ones. `total_decay` takes it so in the
# usual chunks of 32, if $w$ has the inputs' dtype. A matmul needs 16 columns, so we get the answer 16 times, and
# `tl.max` picks one.


# %% tags=["ops"] module="recurrences.dplr.weights"
@jit
def mask_layout(C: tl.constexpr) -> tl.tensor:
    """A matmul's result in the shape of F and Z, for `beside`."""
    return tl.dot(tl.zeros([2 * C, 16], tl.float16), tl.zeros([16, C], tl.float16))


@jit
def as_summands(w: tl.tensor, DOT: tl.constexpr) -> Any:
    return (w,) if w.dtype == DOT else in_parts(w, DOT, PRECISE=True)


@jit
def span_sums(span: tl.tensor, x: tl.tuple, layout: tl.tensor, less: tl.tensor = 0.0, onto: tl.tensor = None) -> Any:
    """`onto + (span - less) @ x`, for a mask `span`."""
    unmarked = hidden_zero() - less
    ones = beside(tl.where(span, unmarked + 1, unmarked), layout)
    return multiply((ones.to(x[0].dtype),), x, onto)


@jit
def stack_factors(summands: tl.tuple, layout: tl.tensor, less: tl.tensor) -> Any:
    """f and z, each divided by τ to the power `less`."""
    t, top = stack_index(layout.shape[1])
    r = tl.arange(0, layout.shape[1])[None, :]
    F, Z = r <= (t - top)[:, None], r > t[:, None]
    return quick_exp(span_sums(F, summands, layout, less)), quick_exp(span_sums(Z, summands, layout, less))


@jit
def total_decay(w: tl.tensor, DOT: tl.constexpr, ACC: tl.constexpr) -> tl.tensor:
    """The logarithm of τ."""
    if w.dtype == DOT and w.shape[0] == 32:
        total = tl.max(matmul(w.T, tl.full([32, 16], 1, DOT), DOT), axis=1)
    else:
        total = tl.sum(w.to(ACC), axis=0)
    return total


# %% [markdown]
# ## The weights
#
# With one split, the pairs are one `multiply` of the scaled stacks. By halves they take a loop over the levels, where
# `stack_crosses` is $L$. The decays must have been through `clamp_decay`, since a zero of $L$ times $-\infty$ is NaN.
# If the loop is `UNROLLED`, its masks are simpler, but it takes more registers.


# %% tags=["ops"] module="recurrences.dplr.weights"
@jit
def stack_crosses(t: tl.tensor, top: tl.tensor, r: tl.tensor, level: tl.tensor) -> tl.tensor:
    return crosses(t, r, level) & ~(top & (r == t))


@jit
def at_level(q_hat: tl.tensor, k_hat: tl.tensor, summands: tl.tuple, layout: tl.tensor, level: tl.tensor) -> Any:
    """The level's factors, and the stack x of its readers and writers."""
    t, top = stack_index(layout.shape[1])
    L = stack_crosses(t[:, None], top[:, None], tl.arange(0, layout.shape[1])[None, :], level)
    factors = quick_exp(span_sums(L, summands, layout))
    reads = tl.where(is_reader(t, level), 1.0, 0.0).to(q_hat.dtype)[:, None]
    return factors, reads * q_hat + (1 - reads) * k_hat


@jit
def pairs_by_halves(
    q_hat: tl.tensor, k_hat: tl.tensor, summands: tl.tuple, layout: tl.tensor, UNROLLED: tl.constexpr = False
) -> tl.tensor:
    DOT: tl.constexpr = q_hat.dtype
    LEVELS: tl.constexpr = 5 if layout.shape[1] == 32 else 4
    t, _ = stack_index(layout.shape[1])
    pairs = matmul(q_hat, k_hat.T, DOT)
    for level in tl.range(0, LEVELS, loop_unroll_factor=LEVELS if UNROLLED else 1, disable_licm=True):
        factors, x = at_level(q_hat, k_hat, summands, layout, level)
        faded = in_parts(factors * x, DOT)
        pairs = tl.where(serves(t[:, None], t[None, :], level), multiply(faded, transposed(faded)), pairs)
    return pairs


# %% [markdown]
# Either way, the mask $M$ comes last. The pairs also hold what each $a$ would read of its own token's $b$, which $M$
# throws away. It is $a \cdot b$ by halves, and $a \cdot e^{-w} b$ with one split. For the delta rule with unit keys
# that is $-\beta$, and the next chapter must spot rates $\beta$ near 2, which keep their rounding errors. So `SPARE`
# leaves it on the diagonal of the top left quarter. There it changes only the top half of $\hat o$, and only after $u$
# has been found.
#
# With `SPARE`, we give each row a time: $2t - 1$ for $a$ and $b$, and $2t$ for $q$ and $k$. A reader sees the writers
# whose time is no later than its own.


# %% tags=["ops"] module="recurrences.dplr.weights"
@jit
def causal_pairs(C: tl.constexpr, SPARE: tl.constexpr = False) -> tl.tensor:
    """M: whether a reader comes after a writer."""
    t, top = stack_index(C)
    writes, reads = (2 * t - top, 2 * t - top) if SPARE else (t, t - top)
    return writes[None, :] <= reads[:, None]


# %% [markdown]
# ## The inverse
#
# The first kernel spent $C$ matmuls of whole tiles on $X$, each eight times the arithmetic that a quarter needs. So for
# once we do take a quarter of a tile. `tl.split` cuts out $W_{ab}$, so here the *corner* is the top left one. We
# [invert](../3_delta_rules/02_ut_transform.py#The-kernel) $I - W_{ab}$ as before, and put the zeros around the result
# with `tl.join`. With 16-bit inputs the inverse is made in `float16`, so we round to that before cutting, and the
# threads have half the bytes to exchange.
#
# The corner still has its spare diagonal, which is no part of the system. `invert` ignores it while it is finite, but
# one strong decay can make $e^{-w}$ overflow. So we clear it, unless `HINTED` says that the caller has promised bounded
# decays.


# %% tags=["ops"] module="recurrences.dplr.forward"
@jit
def top_left(W: tl.tensor, DOT: tl.constexpr) -> tl.tensor:
    C: tl.constexpr = W.shape[0] // 2
    narrow = W.to(tl.float16) if DOT.primitive_bitwidth == 16 else W
    left, _ = tl.split(narrow.reshape(2, C, 2, C).permute(1, 3, 0, 2))
    corner, _ = tl.split(left)
    return corner.to(W.dtype)


@jit
def invert_corner(corner: tl.tensor, HINTED: tl.constexpr, DOT: tl.constexpr) -> tl.tensor:
    if not HINTED:  # `invert` ignores the diagonal, unless one strong decay has made it overflow
        t = tl.arange(0, corner.shape[0])
        corner = tl.where(t[:, None] != t[None, :], corner, 0)
    return invert(-corner, DOT)


@jit
def in_corner(X: tl.tensor) -> tl.tensor:
    """A tile like W, with X in its top left quarter and zeros in the others."""
    C: tl.constexpr = X.shape[0]
    zeros = tl.zeros_like(X)
    return tl.join(tl.join(X, zeros), tl.join(zeros, zeros)).permute(2, 0, 3, 1).reshape(2 * C, 2 * C)


# %% [markdown]
# ## Checks
#
# A small kernel lets us try both ways on one chunk. The slow way must take any mixture of decays, over the features as
# well as the steps. In 16 bits both stacks are rounded before their matmul, so we allow two roundings. In `float16` the
# inputs are so large that their products do not fit in that type.


# %% tags=["checks"] module="recurrences.dplr.weights"
@jit
def weights_kernel(ptrs: tl.tuple, W_ptr: tl.tensor, C: tl.constexpr, K: tl.constexpr, BOUNDED: tl.constexpr) -> None:
    q_ptr, k_ptr, a_ptr, b_ptr, w_ptr = ptrs
    DOT: tl.constexpr = q_ptr.dtype.element_ty
    start, i, row = tl.program_id(0), tl.arange(0, K), tl.arange(0, 2 * C)
    rows, w = stack_rows(start, C, 0, 1, C), load_rows(w_ptr, chunk_rows(start, C, 0, 1, C), i, K)
    q_hat, k_hat = load_stack(a_ptr, q_ptr, rows, i, K), load_stack(b_ptr, k_ptr, rows, i, K)
    summands, layout = as_summands(clamp_decay(w), DOT), mask_layout(C)
    if BOUNDED:
        f, z = stack_factors(summands, layout, 0.5)
        pairs = multiply(in_parts(f * q_hat, DOT), transposed(in_parts(z * k_hat, DOT)))
    else:
        pairs = pairs_by_halves(q_hat, k_hat, summands, layout)
    tl.store(W_ptr + row[:, None] * 2 * C + row[None, :], tl.where(causal_pairs(C, SPARE=True), pairs, 0))


MIXED = 0, -0.01, -0.3, -5, -27, -math.inf


@lab.check(
    *(lab.case(decays=(0, -0.1, -1.2), bounded=True, dtype=dtype) for dtype in (FP32, BF16, FP16)),
    *(lab.case(decays=MIXED, bounded=False, dtype=dtype) for dtype in (FP32, BF16, FP16)),
    lab.case(decays=(*[-0.003] * 12, -700), bounded=False, dtype=FP32),
)
def weights_match_definition(decays: tuple[float, ...], bounded: bool, dtype: torch.dtype) -> None:
    C = 16 if dtype == FP32 else 32
    q, k, a, b = lab.randn(4, C, 64, dtype=dtype) * (1000 if dtype == FP16 else 1)
    w, W = lab.randn(1).new_tensor(decays)[lab.labels(len(decays), C, 64)], lab.randn(2 * C, 2 * C)
    weights_kernel[(1,)]((q, k, a, b, w), W, C, 64, bounded)
    exact = weights_by_definition(torch.cat([a, q]).double(), torch.cat([b, k]).double(), w.double().clamp(min=-800))
    exact.diagonal()[:C] = (a.double() * b * ((-w).exp() if bounded else 1)).sum(1)
    lab.assert_close(W, exact, dtype=FP32, tolerance=2 * lab.TOLERANCES[dtype])


# %%
lab.run(weights_match_definition)

# %% [markdown]
# ## Takeaways
#
# - A tile of pointers may point into two tensors, so one load can bring in a stack.
# - Two `bfloat16` parts have more bits than `float16`, and the range of `float32`.
# - A kernel that is right can be assembled wrongly. Find what sets the fault off, and keep that out of the kernel.
#
# ## Exercises
#
# **1.** Write a kernel that multiplies `x`, of 16 × 32, by `y`, of 32 × 64, in three `bfloat16` matmuls. Both are
# `float32`, and too large for `float16`. Store the two parts of `x` as well. Make each high part by rounding, with
# `.to(tl.bfloat16)`. What does that gain over clearing the low bits?


# %%
# The checker of exercise 1. Run it before the cell below.
@lab.exercise(hint="The low part is what the high part left over, worked out in float32. Leave out low times low.")
def product_in_parts(kernel):
    x, y = 1e6 * lab.randn(16, 32), 1e6 * lab.randn(32, 64)
    (high, low), product = lab.unwritten(2, 16, 32, dtype=BF16), lab.unwritten(16, 64)
    kernel[(1,)](x, y, high, low, product)
    lab.assert_close(product, (x.double() @ y.double()).float(), tolerance=1e-4, name="product")
    lab.assert_close(high.float() + low, x, tolerance=1e-4, name="the sum of the parts")


# %% tags=["exercise"]
@jit
def my_parts_kernel(x_ptr, y_ptr, high_ptr, low_ptr, product_ptr):
    t, i, j = tl.arange(0, 16)[:, None], tl.arange(0, 32), tl.arange(0, 64)
    x, y = tl.load(x_ptr + t * 32 + i), tl.load(y_ptr + i[:, None] * 64 + j)
    # Cut both tiles into parts, store those of x, and add the two terms that are missing here.
    tl.store(product_ptr + t * 64 + j, tl.dot(x.to(tl.bfloat16), y.to(tl.bfloat16)))


product_in_parts.attempt(my_parts_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# The low part is then at most half as large, which gains one bit. `in_parts` has bits to spare, and clearing them takes
# fewer instructions.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 1, in code
@jit
def parts_kernel(x_ptr, y_ptr, high_ptr, low_ptr, product_ptr):
    t, i, j = tl.arange(0, 16)[:, None], tl.arange(0, 32), tl.arange(0, 64)
    x, y = tl.load(x_ptr + t * 32 + i), tl.load(y_ptr + i[:, None] * 64 + j)
    x_high, y_high = x.to(tl.bfloat16), y.to(tl.bfloat16)
    x_low, y_low = (x - x_high).to(tl.bfloat16), (y - y_high).to(tl.bfloat16)
    tl.store(high_ptr + t * 32 + i, x_high)
    tl.store(low_ptr + t * 32 + i, x_low)
    tl.store(product_ptr + t * 64 + j, tl.dot(x_high, y_high) + tl.dot(x_low, y_high) + tl.dot(x_high, y_low))


product_in_parts.verify(parts_kernel)
