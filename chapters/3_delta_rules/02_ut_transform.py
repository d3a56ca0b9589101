# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # The UT transform: inverting a triangle
#
# **Needs:** [The delta rule and its WY representation](01_wy_representation.py).
#
# Each chunk and head has a matrix $I + A$, with ones on its diagonal and zeros above. We need the inverse
# $X = (I + A)^{-1}$, for thousands of such matrices, each at most 64 × 64. That is the hard part of the UT transform,
# which DeltaNet, Gated DeltaNet and RWKV-7 all need for their chunks. This chapter finds a method that is made of
# matmuls and is also accurate. The most tempting one is not.

# %%
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP16, FP32
from fla_book.checks.recurrences.linear.forward import LENGTHS, VARIANTS
from fla_book.checks.recurrences.triangular.system import kkt_inputs
from fla_book.ops.common.l2norm import l2norm_ref
from fla_book.ops.common.numerics import matmul
from fla_book.ops.common.varlen import clear_tail, count_sequences, count_slots, join_pieces, split_chunks
from fla_book.ops.recurrences.chunks import load_rows, own_chunk, store_rows
from fla_book.ops.recurrences.triangular.system import (
    CHUNK_SIZES,
    chunk_scaled_dot_kkt_fwd,
    chunk_scaled_dot_kkt_fwd_ref,
)
from fla_book.runtime import (
    FLOATS,
    Call,
    accumulator,
    accumulator_dtype,
    architecture,
    check_bounds,
    contiguous,
    jit,
    operator,
    require_choice,
    require_sequences,
    require_tensor,
)

# %% [markdown]
# ## Row by row
#
# [The first kernel](01_wy_representation.py#A-first-kernel) found each row of $X$ from the rows above, by forward
# substitution. That is accurate, and it is what PyTorch's triangular solver does for our reference. But it is a chain
# of $C$ small steps, and chains are what we set out to avoid.


# %% tags=["api"] module="recurrences.triangular.inverse"
def solve_tril_ref(
    A: Tensor, cu_seqlens: Tensor | None = None, *, output_dtype: torch.dtype | None = torch.float32
) -> Tensor:
    """`solve_tril` in plain PyTorch."""
    C, wide, blocks = A.shape[3], accumulator_dtype(A.dtype, output_dtype or A.dtype), []
    for chunk in split_chunks(A.to(wide), cu_seqlens, C):
        L = chunk.shape[1]
        eye = torch.eye(L, dtype=wide, device=A.device)
        X = torch.linalg.solve_triangular(eye + chunk[..., :L].transpose(1, 2).tril(-1), eye, upper=False)
        blocks.append(torch.nn.functional.pad(eye + X.tril(-1), (0, C - L)).transpose(1, 2))
    return join_pieces(blocks, A.shape[1]).to(output_dtype or A.dtype)


# %% [markdown]
# ## A shortcut that fails
#
# For a number $a$ we have $1 / (1 + a) = 1 - a + a^2 - \cdots$, and the same series holds for our matrix. Each power of
# $A$ has one more diagonal of zeros, so $A^C = 0$ and the series ends. Better still, it factors, since every exponent
# is a sum of distinct powers of two in just one way:
#
# $$
# X = (I - A)\, (I + A^2)\, (I + A^4) \cdots (I + A^{C/2}) .
# $$
#
# This is *repeated squaring*. For $C = 64$ it takes ten matmuls, five to square and five to multiply the factors, and
# on random keys it works.


# %%
def invert_by_squaring(A):
    X, power = torch.eye(len(A)) - A, A
    for _ in range(5):
        power = power @ power
        X = X + X @ power
    return X


k = l2norm_ref(torch.randn(64, 64))
A = (k @ k.T).tril(-1)
lab.assert_close(invert_by_squaring(A), torch.linalg.inv(torch.eye(64) + A))

# %% [markdown]
# Random keys hardly overlap. Real text repeats itself, so take the other extreme: 64 identical keys, with $\beta = 1$.
# Then $A$ is all ones below the diagonal. We know the answer. Row $t$ of the system says $u_0 + \dots + u_t = y_t$, so
# $u_t = y_t - y_{t-1}$: each token replaces the value of the one before. So $X$ has 1 on the diagonal and −1 just below
# it.

# %%
A = torch.ones(64, 64).tril(-1)
differences = torch.eye(64) - torch.ones(63).diag(-1)
print(f"The largest entry of A to the 32nd is {A.matrix_power(32).max():.1e}")
with lab.rejected():
    lab.assert_close(invert_by_squaring(A), differences)

# %% [markdown]
# An entry of $A^m$ counts the ways to get from one token to another in $m$ hops, and there are astronomically many. The
# series reaches its answer of 0 by subtracting such counts from each other, and `float32` has only seven digits.
#
# ## Block by block
#
# Return to substitution, but with blocks for rows. Cut the matrices into quarters:
#
# $$
# A = \begin{pmatrix} A_{11} & 0 \\ A_{21} & A_{22} \end{pmatrix}, \quad
# X = \begin{pmatrix} X_{11} & 0 \\ X_{21} & X_{22} \end{pmatrix} .
# $$
#
# Multiply out $(I + A)\, X = I$. The diagonal quarters say that $X_{11}$ and $X_{22}$ are the inverses of $I + A_{11}$
# and $I + A_{22}$: the same problem at half the size. The *corner* says $A_{21} X_{11} + (I + A_{22})\, X_{21} = 0$, so
#
# $$
# X_{21} = -X_{22}\, A_{21}\, X_{11} .
# $$
#
# So two matmuls merge two inverses into one of twice the size. A diagonal block of size 1 is just the number 1, and
# from there six *levels* of merging, numbered 0 to 5, reach 64. The difference from squaring is that each level's
# result is a part of the final answer. If the answer is small, nothing large is made on the way.

# %% tags=["figure"]
lab.draw_boxes(
    "An 8 by 8 inverse is filled in three levels: four corners of size 1, two of size 2 and one of size 4",
    {
        "The level that fills each entry" if t == 0 else " " * t: [
            *(lab.Boxes([(t ^ s).bit_length() - 1], (t ^ s).bit_length() - 1) for s in range(t)),
            lab.Boxes(["·"] + [""] * (7 - t)),
        ]
        for t in range(8)
    },
)

# %% [markdown]
# All the merges of one level can be done at once. Suppose that $X$ holds the finished blocks on its diagonal, and zeros
# elsewhere, and that we mask $A$ down to this level's corners. Then $X \cdot \text{corners} \cdot X$ multiplies each
# corner by the blocks beside and above it, and by nothing else. Subtracting it from $X$ fills in every $X_{21}$.
#
# The mask is simple too. Tokens $t$ and $s$ first share a block at the level of the highest bit in which they differ.
# Their exclusive or, `t ^ s`, has just the bits that differ, so we want the entries where shifting it right by `level`
# leaves 1.

# %%
t, s = torch.arange(64)[:, None], torch.arange(64)
X = torch.eye(64)
for level in range(6):
    X = X - X @ (A * ((t ^ s) >> level == 1)) @ X
assert torch.equal(X, differences)

# %% [markdown]
# ## The cost
#
# For 8 × 4,096 tokens and 32 heads there are 16,384 matrices. Each must be written whole, but of its sixteen blocks of
# 16 × 16 only ten need to be read. That sets the floor, although our kernel will read them all. Level 0 needs no
# matmul, since $X$ is still the identity. The other five need two each, which makes ten, as with squaring. In
# `float32`, each of those is [three matmuls in tf32](../2_linear_attention/04_linear_attention.py#A-matmul-of-tiles),
# which the tensor cores take at half their full rate.

# %%
machine = lab.recorded("squared_relu_speed").machine
print(f"HBM: {16384 * 26 * 16 * 16 * 4 / machine.bytes_per_second * 1e3:.2f} ms")
print(f"Ten whole matmuls in float32: {16384 * 10 * 3 * 2 * 2 * 64**3 / machine.flops_per_second * 1e3:.2f} ms")

# %% [markdown]
# In 16 bits the matmuls would take a sixth as long, and be no trouble. In `float32` they are over four times the floor,
# and the kernel would be compute-bound.
#
# ## The kernel
#
# ### By masks
#
# The loop above is already a kernel. It works on the last two axes, so it can also take a stack of matrices. Level 0
# multiplies $A$ by its mask, where the others select from $A$ with `tl.where`. That avoids a
# [fault in the compiler](07_delta_gradients.py#When-the-compiler-is-wrong), which we will meet later.


# %% tags=["ops"] module="recurrences.triangular.inverse"
@jit
def invert_by_masks(A: tl.tensor, DOT: tl.constexpr) -> tl.tensor:
    """`(I + A)⁻¹` over the last two axes, for an `A` that is zero on and above its diagonal."""
    SIZE: tl.constexpr = A.shape[-1]
    t, s = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    X = (t == s).to(A.dtype) + tl.where(t ^ s == 1, -1.0, 0.0) * A
    for level in tl.static_range(1, 6):
        if 2**level < SIZE:
            corners = tl.where((t ^ s) >> level == 1, -A, 0)
            narrow = X.to(DOT)  # even to float16, whose range is enough for an inverse
            X += matmul(matmul(narrow, corners.to(DOT), DOT).to(DOT), narrow, DOT)
    return X


# %% [markdown]
# ### By halves
#
# Those matmuls multiply mostly zeros. To avoid that, really cut the matrix up, and use the block formula as it stands.
# We stop cutting at 16 × 16, the smallest size that `tl.dot` takes, and use masks from there. For $C = 64$ that leaves
# a fifteenth of the arithmetic.
#
# Triton cannot slice a tile, so it takes some shuffling. `tl.split` takes apart a last axis of length 2, and `tl.join`
# makes one. We reshape so that "which half of the rows" and "which half of the columns" are axes, move those to the
# end, and split twice. The two diagonal quarters go onto a stack, so that one call inverts both. A `jit` function may
# call itself, as long as its shapes bring the recursion to an end while it is compiled.


# %% tags=["ops"] module="recurrences.triangular.inverse"
@jit
def invert_by_halves(A: tl.tensor, DOT: tl.constexpr) -> tl.tensor:
    """The same, for a stack of matrices: `[n, size, size]`."""
    n: tl.constexpr = A.shape[0]
    HALF: tl.constexpr = A.shape[1] // 2
    if HALF < 16:
        X = invert_by_masks(A, DOT)
    else:
        left, right = tl.split(A.reshape(n, 2, HALF, 2, HALF).permute(0, 2, 4, 1, 3))
        A11, A21 = tl.split(left)
        _, A22 = tl.split(right)
        stacked = invert_by_halves(tl.join(A11, A22).permute(0, 3, 1, 2).reshape(2 * n, HALF, HALF), DOT)
        X11, X22 = tl.split(stacked.reshape(n, 2, HALF, HALF).permute(0, 2, 3, 1))
        X21 = matmul(matmul(X22, -A21, DOT), X11, DOT)
        quarters = tl.join(tl.join(X11, X21), tl.join(tl.zeros_like(X11), X22))
        X = quarters.permute(0, 3, 1, 4, 2).reshape(n, 2 * HALF, 2 * HALF)
    return X


# %% [markdown]
# Cutting moves numbers between threads, which takes time too. It pays in `float32`, but not in 16 bits. `invert` makes
# that choice. For either 16-bit type it multiplies in `float16`, which has three more bits than `bfloat16`. The entries
# of a stable rule's inverse are near 1 or below, so they need no great range.


# %% tags=["ops"] module="recurrences.triangular.inverse"
@jit
def invert(A: tl.tensor, DOT: tl.constexpr) -> tl.tensor:
    """`(I + A)⁻¹` for one tile, to the precision of `DOT`."""
    if DOT.primitive_bitwidth == 16:
        X = invert_by_masks(A, tl.float16)
    else:
        X = invert_by_halves(A[None, :, :], DOT).reshape(A.shape)
    return X


# %% [markdown]
# ### A cheaper inverse
#
# In 16 bits, `invert` goes by masks, and takes ten matmuls of whole tiles for 64 tokens. Six of them only work on four
# blocks of 16 × 16 along the diagonal. So we cut those blocks out, and invert them as a batch, with a warp for each.
# Then $D$ holds the inverses of the diagonal blocks of $I + A$. Let $Q$ be the rest of $A$, so that
# $I + A = D^{-1} + Q$. Then $X\, (D^{-1} + Q) = I$, so
#
# $$
# X = D - X\, (Q\, D) .
# $$
#
# `invert_by_blocks` starts from $X = D$, and applies this three times. Each round gets one more diagonal of blocks
# right, and there are only three below the main one. The matmuls' right side never changes, which
# [suits the tensor cores](../2_linear_attention/13_mamba2_chain.py#Derivation).


# %% tags=["ops"] module="recurrences.triangular.inverse"
@jit
def invert_diagonal_blocks(A: tl.tensor) -> tl.tensor:
    block = tl.arange(0, 4)
    is_diagonal = block[:, None, None, None] == block[None, None, :, None]
    blocks = tl.sum(tl.where(is_diagonal, A.reshape(4, 16, 4, 16), 0), axis=2)
    inverses = invert_by_masks(blocks, tl.float16)
    return tl.where(is_diagonal, inverses[:, :, None, :], 0).reshape(64, 64)


@jit
def invert_by_blocks(A: tl.tensor) -> tl.tensor:
    """`invert` for a tile of 64 × 64, to the precision of float16."""
    t, D = tl.arange(0, 64), invert_diagonal_blocks(A)
    minus_rest = tl.where(t[:, None] // 16 != t[None, :] // 16, -A, 0)
    step = tl.dot(minus_rest.to(tl.float16), D.to(tl.float16)).to(tl.float16)
    X = D
    for _ in tl.static_range(3):
        X = tl.dot(X.to(tl.float16), step, D)
    return X


# %% [markdown]
# ### The backward, and the operator
#
# Change $A$ by a small $\Delta A$. Since $(I + A)\, X$ stays $I$, the change in $X$ satisfies
# $\Delta A\, X + (I + A)\, \Delta X = 0$, so $\Delta X = -X\, \Delta A\, X$. As for any matmul, the gradient has the
# outer factors transposed:
#
# $$
# dA = -X^\top dX\, X^\top, \quad \text{below the diagonal} .
# $$

# %%
A = torch.randn(5, 5, dtype=torch.float64).requires_grad_()
X, dX = torch.linalg.inv(torch.eye(5) + A.tril(-1)), torch.randn_like(A)
lab.assert_close(-(X.T @ dX @ X.T).tril(-1), torch.autograd.grad(X, A, dX)[0])

# %% [markdown]
# The caller may have asked for $X$ in 16 bits, so the backward inverts again rather than trust it. One kernel then
# serves both directions. In a short chunk the missing rows of $A$ load as zeros, and do not touch the rows above.
#
# `maxnreg` limits the registers that a thread may use. The compiler would take all it can get, but with fewer, more
# programs fit on an SM. At that higher occupancy, they fill each other's waits.


# %% tags=["ops"] module="recurrences.triangular.inverse"
@jit(do_not_specialize=["N", "T"])
def solve_tril_kernel(
    A_ptr: tl.tensor,
    dX_ptr: tl.tensor,
    result_ptr: tl.tensor,
    cu_seqlens: tl.tensor,
    N: tl.int64,
    T: tl.int64,
    H: tl.constexpr,
    C: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    rows, _, _ = own_chunk(cu_seqlens, N, T, H, C)
    s = tl.arange(0, C)
    below = s[:, None] > s[None, :]
    X = invert(tl.where(below, load_rows(A_ptr, rows, s, C).to(ACC), 0), ACC)
    if dX_ptr is None:
        result = tl.where(below, X, (s[:, None] == s[None, :]).to(ACC))
    else:
        dX = tl.where(below, -load_rows(dX_ptr, rows, s, C), 0)
        result = tl.where(below, matmul(matmul(X.T, dX, ACC), X.T, ACC), 0)
    store_rows(result_ptr, rows, s, C, result)


def backward_warps(A: Tensor) -> int:
    """Four would reach tensor memory, on the GPUs that have it, and nothing has been checked there."""
    return 2 if architecture(A).startswith(("sm10", "sm11")) else 4


def launch_inverse(A: Tensor, dX: Tensor | None, cu_seqlens: Tensor | None, dtype: torch.dtype) -> Tensor:
    N, (_, T, H, C), result = count_sequences(A, cu_seqlens), A.shape, A.new_empty(A.shape, dtype=dtype)
    pointers = A.contiguous(), contiguous(dX), result, contiguous(cu_seqlens)
    ACC = accumulator(A.dtype, dtype if dX is None else dX.dtype)
    options = {"num_warps": 2, "maxnreg": 168} if dX is None else {"num_warps": backward_warps(A)}
    solve_tril_kernel[(count_slots(A, cu_seqlens, C) * H,)](*pointers, N, T, H, C, ACC, **options)
    clear_tail(cu_seqlens, result)
    return result


@operator
def inverse(A: Tensor, cu_seqlens: Tensor | None, dtype: torch.dtype) -> Tensor:
    check_bounds(cu_seqlens, total=A.shape[1])
    return launch_inverse(A, None, cu_seqlens, dtype)


@operator
def inverse_backward(A: Tensor, dX: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    return launch_inverse(A, dX, cu_seqlens, A.dtype)


@inverse.backward(saving=["A", "cu_seqlens"])
def inverse_gradients(call: Call, dX: Tensor) -> dict[str, Tensor]:
    return {"A": inverse_backward(call.A, dX, call.cu_seqlens)}


# %% tags=["api"] module="recurrences.triangular.inverse"
def solve_tril(
    A: Tensor, cu_seqlens: Tensor | None = None, *, output_dtype: torch.dtype | None = torch.float32
) -> Tensor:
    """`(I + A)⁻¹` for each chunk.

    Args:
        A: `[B, T, H, C]`, with C of 16, 32 or 64. Each token has its row of its chunk's matrix, as from
            `chunk_scaled_dot_kkt_fwd`. Whatever lies on or above the diagonal is ignored.
        cu_seqlens: The `[N + 1]` bounds of packed sequences. B is then 1.
        output_dtype: The result's dtype, or None for that of `A`.

    Returns:
        A tensor laid out like `A`, with zeros above each diagonal.
    """
    require_tensor("A", A, "B T H C")
    require_sequences("A", A, cu_seqlens)
    if A.shape[3] not in CHUNK_SIZES:
        raise ValueError(f"A has chunks of {A.shape[3]} tokens; expected 16, 32 or 64")
    require_choice("output_dtype", output_dtype, (*FLOATS, None))
    return inverse(A, cu_seqlens, output_dtype or A.dtype)


# %% [markdown]
# ## Checks
#
# The matrices come from real keys, in few dimensions so that they overlap strongly. We put noise on and above the
# diagonal, which must be ignored.


# %% tags=["checks"] module="recurrences.triangular.inverse"
def triangles(
    shape: tuple[int, ...], dtype: torch.dtype = FP32, lengths: list[int] | None = None, K: int = 4
) -> dict[str, Any]:
    inputs = kkt_inputs((*shape[:3], K), shape[3], dtype, lengths)
    A = chunk_scaled_dot_kkt_fwd_ref(**inputs, output_dtype=dtype)
    return {"A": torch.where(A == 0, torch.randn_like(A), A), "cu_seqlens": inputs["cu_seqlens"]}


@lab.check(
    lab.case(shape=(2, 70, 2, 64)),
    lab.case(shape=(1, 50, 2, 16), lengths=[0, 16, 1, 33, 0]),
    lab.case(shape=(1, 40, 3, 32), dtype=BF16),
    lab.case(shape=(1, 40, 1, 32), dtype=FP16, output_dtype=None),
    lab.full_size(shape=(8, 4096, 32, 64)),
    *(lab.full_size(shape=(1, 500, 3, C), lengths=[130, 0, 370]) for C in CHUNK_SIZES),
)
def inverse_matches_reference(
    shape: tuple[int, ...], dtype: torch.dtype = FP32, lengths: list[int] | None = None, **changes: Any
) -> None:
    lab.assert_matches_reference(solve_tril, solve_tril_ref, **triangles(shape, dtype, lengths) | changes)


@lab.check(*(lab.case(C=C) for C in CHUNK_SIZES))
def identical_keys_give_differences(C: int) -> None:
    k = l2norm_ref(lab.randn(1, 1, 1, 64), eps=0).expand(1, C, 1, 64)
    X = solve_tril(chunk_scaled_dot_kkt_fwd(k, chunk_size=C))
    lab.assert_close(X.squeeze(), k.new_ones(C).diag() - k.new_ones(C - 1).diag(-1))


@jit
def by_blocks_kernel(A_ptr: tl.tensor, X_ptr: tl.tensor) -> None:
    at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    tl.store(X_ptr + at, invert_by_blocks(tl.load(A_ptr + at)))


@lab.check()
def the_cheaper_inverse_matches() -> None:
    A, X = triangles((1, 64, 1, 64), K=32)["A"], lab.unwritten(64, 64)
    by_blocks_kernel[(1,)](A.squeeze().tril(-1), X)
    lab.assert_close(X, solve_tril_ref(A).squeeze(), dtype=FP32, tolerance=lab.TOLERANCES[FP16])


@lab.check(lab.case(lengths=None), lab.case(lengths=[33, 0, 2]))
def inverse_passes_gradcheck(lengths: list[int] | None) -> None:
    lab.assert_gradcheck(solve_tril, **triangles((1, 35, 1, 32), torch.float64, lengths), output_dtype=None)


@lab.example(solve_tril, solve_tril_ref, chunkwise=True)
def inverse_example(sample: lab.Sample) -> dict[str, Any]:
    C = 64 if sample.D > 32 else sample.choose(16, 32)
    A = sample.adjusted(sample.tokens(sample.H * max(sample.D // C, 1), C), lambda x: x / 8)
    return {"A": A, "cu_seqlens": sample.cu_seqlens(), "output_dtype": sample.choose(None, accumulator_dtype(A.dtype))}


# %%
lab.run(
    inverse_matches_reference, identical_keys_give_differences, the_cheaper_inverse_matches, inverse_passes_gradcheck
)

# %% [markdown]
# ## Performance
#
# The alternative is the first version, with masks on the whole tile.


# %% tags=["checks"] module="recurrences.triangular.inverse"
@jit(do_not_specialize=["T"])
def masks_kernel(A_ptr: tl.tensor, X_ptr: tl.tensor, T: tl.int64, H: tl.constexpr) -> None:
    rows, _, _ = own_chunk(None, 0, T, H, 64)
    s = tl.arange(0, 64)
    store_rows(X_ptr, rows, s, 64, invert_by_masks(load_rows(A_ptr, rows, s, 64), tl.float32))


def solve_by_masks(A: Tensor, cu_seqlens: None) -> Tensor:
    (_, T, H, _), X = A.shape, torch.empty_like(A)
    masks_kernel[(count_slots(A, None, 64) * H,)](A, X, T, H)
    return X


@lab.benchmark("The inverse, 8 × T × 32 × 64", sizes=LENGTHS, target=lab.FasterThan(1.5, "fla"), variants=VARIANTS)
def inverse_speed(T: int = 4096, packed: bool = False) -> lab.Workload:
    k, cu_seqlens = lab.batch((8, T, 32, 128), BF16, packed)
    A = chunk_scaled_dot_kkt_fwd(l2norm_ref(k), None, torch.randn_like(k[..., 0]).sigmoid(), cu_seqlens)
    return lab.Workload(
        solve_tril,
        solve_tril_ref,
        {"A": A, "cu_seqlens": cu_seqlens},
        least_bytes=A.nbytes * 26 // 16,
        peers=lab.installed_peer("fla.ops.utils.solve_tril", "solve_tril"),
        alternatives={"by masks": solve_by_masks},
    )


# %%
lab.show(inverse_speed)

# %% [markdown]
# Cutting the matrix up is about four times as fast as masking it. The masks are slower even than we estimated, because
# splitting each operand into two tf32 parts is work too. What is left, at about three times the floor, is no longer
# mostly matmuls. It is that splitting, and the shuffling between one matmul and the next.
#
# ## Takeaways
#
# - An identity can be exact and still be useless, if it passes through huge numbers on the way to a small one.
# - Block substitution takes as few matmuls as repeated squaring, and makes only parts of the answer.
# - Random inputs are often the easiest ones. Test with identical keys too.
#
# ## Exercises
#
# **1.** Some models let $\beta$ go up to 2. What is $X$ for identical keys with $\beta = 2$?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# Column $s$ of $X$ is the $u$ that comes from a $y$ with a single 1, at token $s$. That token stores the 1. Each later
# one writes $-\beta$ times what is stored, which multiplies the store by $1 - \beta$. So below the diagonal
# $X_{ts} = -\beta\, (1 - \beta)^{t - s - 1}$, which here is −2 and 2 in turn. With any larger $\beta$ the entries grow
# exponentially, and so does the recurrence itself.
#
# </details>

# %% tags=["solution"]
# The solution to exercise 1, in code
X, signs = solve_tril(torch.full((1, 64, 1, 64), 2.0)).squeeze(), (-1.0) ** torch.arange(64)
lab.assert_close(X, torch.eye(64) + 2 * signs.outer(signs).tril(-1))

# %% [markdown]
# **2.** Would repeated squaring do for the 16 × 16 blocks, at least? Begin by finding the largest entry of $A^8$ for
# identical keys.
#
# <details markdown="1">
# <summary>Solution</summary>
#
# A way from the first token to the last in eight hops stops at 7 of the 14 tokens in between, and there are 3,432 such
# choices. Small whole numbers happen to be exact. But with $\beta = 0.9$, counts like that cost `float32` about three
# of its seven digits, and `float16` all of its three. It would save no matmuls either.
#
# </details>
#
# **3.** The block formula also solves a system without the whole inverse. Write a kernel for $u = (I + A)^{-1}\, y$,
# where `A` is `[n, 32, 32]`, and `y` and `u` are `[n, 32, V]`. Each of the $n$ systems gets a program. You may use
# `invert_by_masks` on tiles of 16 × 16, but on nothing larger.


# %%
# The checker of exercise 3. Run it before the cell below.
@lab.exercise(hint="Write out the bottom 16 rows of (I + A) u = y in quarters. The top half of u is known.")
def solve_by_blocks(kernel):
    k, y, u = l2norm_ref(lab.randn(3, 32, 8)), lab.randn(3, 32, 64), lab.unwritten(3, 32, 64)
    A = (k @ k.mT).tril(-1)
    kernel[(3,)](A, y, u, V=64)
    lab.assert_close(u, torch.linalg.solve_triangular(A, y, upper=False, unitriangular=True), name="u")


# %% tags=["exercise"]
@jit
def my_solve_kernel(A_ptr, y_ptr, u_ptr, V: tl.constexpr):
    row = 32 * tl.program_id(0) + tl.arange(0, 16)[:, None]
    quarter, half = row * 32 + tl.arange(0, 16), row * V + tl.arange(0, V)  # the top left of A, and the top of y
    X11 = invert_by_masks(tl.load(A_ptr + quarter), tl.float32)
    tl.store(u_ptr + half, matmul(X11, tl.load(y_ptr + half), tl.float32))
    # That is the top half of u. Load A21, A22 and the rest of y, and store the bottom half.


solve_by_blocks.attempt(my_solve_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# The bottom rows say $A_{21} u_1 + (I + A_{22})\, u_2 = y_2$, so $u_2 = X_{22}\, (y_2 - A_{21} u_1)$. This saves making
# the corner. But in the delta rule $y$ depends on the state, so the chain would wait for three matmuls in place of one.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 3, in code
@jit
def solve_by_blocks_kernel(A_ptr, y_ptr, u_ptr, V: tl.constexpr):
    row = 32 * tl.program_id(0) + tl.arange(0, 16)[:, None]
    quarter, half = row * 32 + tl.arange(0, 16), row * V + tl.arange(0, V)
    A11, A21, A22 = tl.load(A_ptr + quarter), tl.load(A_ptr + quarter + 512), tl.load(A_ptr + quarter + 512 + 16)
    u1 = matmul(invert_by_masks(A11, tl.float32), tl.load(y_ptr + half), tl.float32)
    rest = tl.load(y_ptr + half + 16 * V) - matmul(A21, u1, tl.float32)
    tl.store(u_ptr + half, u1)
    tl.store(u_ptr + half + 16 * V, matmul(invert_by_masks(A22, tl.float32), rest, tl.float32))


solve_by_blocks.verify(solve_by_blocks_kernel)

# %% [markdown]
# ## Sources
#
# - The UT transform is set out by Thierry Joffrain and others in *Accumulating Householder Transformations,
#   Revisited*. Songlin Yang's [DeltaNet Explained, Part II](https://sustcsonglin.github.io/blog/2024/deltanet-2/)
#   applies it to the delta rule, and reads the inverse as a sum over the paths between tokens.
# - Inverting by halves is an old method. The [GPU code of SPRAL](https://github.com/ralna/spral) has a form of it, and
#   refers for its accuracy to Nicholas Higham's *Stability of Parallel Triangular System Solvers*.
# - The operator's name, arguments and layout are [fla's](https://github.com/fla-org/flash-linear-attention). Its kernel
#   substitutes row by row within blocks of 16, and merges those with the same block formula.
