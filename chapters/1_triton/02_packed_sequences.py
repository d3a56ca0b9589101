# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Packed sequences
#
# **Needs:** [Start here](01_start_here.py).
#
# Documents come in all lengths, but a tensor is a box. The usual answer is to *pad* each sequence to the length of the
# longest, and then every layer spends time and memory on the padding. The better answer is to *pack* the sequences end
# to end in one long row, and to note where each begins. Libraries call this *variable-length* input, or *varlen*, and
# every sequence operator in this book accepts it.
#
# This chapter introduces the format and the two operators that convert to and from it. They do no arithmetic at all,
# which leaves us free to learn two other things: how a kernel stays safe when its addresses come from data, and what it
# costs when the host has to wait for the GPU.

# %%
import math
from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from fla_book import lab
from fla_book.runtime import (
    COPYABLE,
    Call,
    cdiv,
    check_bounds,
    count_sms,
    fetch,
    is_traced,
    jit,
    next_power_of_2,
    operator,
    read_lengths,
    require_choice,
    require_cu_seqlens,
    require_integer,
    require_tensor,
    unknown_size,
)

# %% [markdown]
# ## The format
#
# Take $N$ sequences. Padded, they fill a tensor `[N, S, ...]`, where $S$ is at least the longest length. The padding
# may be on the right, or on the left, which lines up the last tokens for generating text. Packed, they fill `[T, ...]`,
# where $T$ is at least the sum of the lengths.

# %% tags=["figure"]
lab.draw_boxes(
    "Three sequences of 3, 5 and 2 tokens, padded on the left and then packed",
    {
        "Padded on the left: N = 3, S = 5": [lab.Boxes("00"), lab.Boxes("abc", 0)],
        " ": [lab.Boxes("defgh", 1)],
        "  ": [lab.Boxes("000"), lab.Boxes("ij", 2)],
        "Packed: T = 10": [lab.Boxes("abc", 0), lab.Boxes("defgh", 1), lab.Boxes("ij", 2)],
        "cu_seqlens = [0, 3, 8, 10]": [
            lab.Boxes(["0 to 3"], 0, width=3),
            lab.Boxes(["3 to 8"], 1, width=5),
            lab.Boxes(["8 to 10"], 2, width=2),
        ],
    },
)

# %% [markdown]
# The boundaries are kept in `cu_seqlens`, short for *cumulative sequence lengths*. It holds $N + 1$ integers, which
# start at 0 and never fall. Sequence $n$ begins at `cu_seqlens[n]` and stops just before `cu_seqlens[n + 1]`. Two equal
# neighbours make an empty sequence, which is allowed.
#
# The last bound is usually $T$. But a server keeps its tensors at a fixed size, so the bounds may end sooner. The
# tokens after them, the *tail*, belong to no sequence. They affect nothing, and their outputs and gradients are zero.
#
# Whatever follows the token axis just comes along, so we treat it as $M$ *channels*. For tokens of shape `[H, D]`,
# $M = H D$.
#
# ## References
#
# The lengths are the differences of the bounds. From them we can mark which places of the padded tensor hold real
# tokens. Packing reads those places in order, and unpacking writes them into zeros.


# %% tags=["ops"] module="sequences.packing"
def real_tokens(cu_seqlens: Tensor, S: int, padding_side: str) -> Tensor:
    """An `[N, S]` mask that is false on the padding."""
    s, lengths = torch.arange(S, device=cu_seqlens.device), cu_seqlens.diff()[:, None]
    return s >= S - lengths if padding_side == "left" else s < lengths


# %% [markdown]
# The references take the same arguments as the operators will. `desired_shape` chooses $S$, which is otherwise the
# longest length. `total` chooses $T$, and we will see its purpose shortly.


# %% tags=["api"] module="sequences.packing"
def prepare_lens_ref(cu_seqlens: Tensor) -> Tensor:
    """`prepare_lens` in plain PyTorch."""
    return cu_seqlens.diff()


def pack_sequence_ref(x: Tensor, cu_seqlens: Tensor, padding_side: str = "left", *, total: int | None = None) -> Tensor:
    """`pack_sequence` in plain PyTorch."""
    tokens = x[real_tokens(cu_seqlens, x.shape[1], padding_side)]
    if total is None or total == len(tokens):
        return tokens
    return torch.cat([tokens, x.new_zeros(total - len(tokens), *x.shape[2:])])


def unpack_sequence_ref(
    x: Tensor, cu_seqlens: Tensor, padding_side: str = "left", desired_shape: Sequence[int] | None = None
) -> Tensor:
    """`unpack_sequence` in plain PyTorch."""
    S = max(cu_seqlens.diff().tolist(), default=0) if desired_shape is None else desired_shape[1]
    padded = x.new_zeros(len(cu_seqlens) - 1, S, *x.shape[1:])
    padded[real_tokens(cu_seqlens, S, padding_side)] = x[: cu_seqlens[-1]]
    return padded


# %% [markdown]
# ## The backward pass
#
# Here is a fact that will serve us for several chapters. Suppose that an operator is linear, so that $y = Ax$ for some
# matrix $A$. Then $x_j$ reaches the loss through every $y_i$, with weight $A_{ij}$, and the chain rule gives
#
# $$
# dx_j = \sum_i A_{ij}\, dy_i , \qquad \text{that is,} \qquad dx = A^\top dy .
# $$
#
# **The backward of a linear operator is its transpose.** It does not involve $x$, so $x$ need not be saved.
#
# Packing is linear. Its matrix has a 1 at $(i, j)$ if packed token $i$ comes from padded place $j$, and zeros
# elsewhere. The transpose sends each packed token back to where it came from, and gives the padding zero. That is
# unpacking. So each of the two operators is the other's backward. Here it is on the three sequences of the picture,
# whose `cu_seqlens` we get from their lengths with `lab.bounds_of`.

# %%
cu_seqlens = lab.bounds_of([3, 5, 2])
padded, packed = lab.randn(3, 5, 4).requires_grad_(), lab.randn(10, 4).requires_grad_()

(dx,) = torch.autograd.grad(pack_sequence_ref(padded, cu_seqlens), padded, grad_outputs=packed)
lab.assert_close(dx, unpack_sequence_ref(packed, cu_seqlens))
(dx,) = torch.autograd.grad(unpack_sequence_ref(packed, cu_seqlens), packed, grad_outputs=padded)
lab.assert_close(dx, pack_sequence_ref(padded, cu_seqlens))

# %% [markdown]
# ## The cost
#
# Packing reads and writes the $T$ real tokens and never touches the padding. Unpacking reads $T$ tokens and writes all
# $NS$ places. So either operator and its backward together move $(3T + NS)\,M$ elements. For 16 sequences of 256, 512,
# 768, …, 4,096 tokens, with 2,048 channels of `bfloat16`:

# %%
least_bytes = (3 * sum(range(256, 4097, 256)) + 16 * 4096) * 2048 * 2
print(f"The floor is {least_bytes / lab.recorded('pack_speed').machine.bytes_per_second * 1e3:.3f} ms.")

# %% [markdown]
# ### The cost of asking the GPU a question
#
# A launch does not wait for its kernel. It only adds the kernel to a queue, and Python runs on, usually far ahead of
# the GPU. That is how the host's slowness stays hidden. But `cu_seqlens` lives on the GPU, and may be the output of a
# kernel that is still queued. To learn even one of its values, the host must wait until the queue is empty. The GPU
# then stands idle until the host has prepared the next launch. This is a **host synchronisation**.
#
# It also rules out *CUDA graphs*, which record a series of launches once and replay them with no Python at all. A
# replay cannot stop for the host to make a decision.
#
# So the book has a rule: *kernels* read `cu_seqlens`, and the host looks only at shapes. The one exception is an output
# whose shape depends on the bounds. Packing is such a case, since the host needs $T$ to allocate the result. A caller
# who already knows $T$, or a limit on it, can pass that as `total` and avoid the wait.
#
# ## A program finds its sequence
#
# If the host never reads the bounds, it cannot check them, and a wrong bound would become a wrong address. So the
# kernel *clamps* what it reads into the range from 0 to $T$. Bad bounds then give a meaningless result, but cannot
# touch memory that belongs to something else.
#
# A `jit` function can be called from a kernel, and is pasted in when that is compiled. This one will serve the whole
# book, so it also covers an ordinary batch, with no `cu_seqlens`. A batch's sequences lie end to end in memory too, and
# all have the same length. Note that $T$ is always the size of the token axis: one sequence's length in a batch, and
# all the lengths together when packed. The compiler settles `is None`, and keeps only one of the branches.


# %% tags=["ops"] module="common.varlen"
@jit
def sequence_bounds(cu_seqlens: tl.tensor, n: tl.tensor, T: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where sequence n begins, and where the next one does, among all the tokens."""
    if cu_seqlens is None:
        first = n * T
        stop = first + T
    else:
        first = tl.minimum(tl.maximum(tl.load(cu_seqlens + n), 0), T)
        stop = tl.minimum(tl.maximum(tl.load(cu_seqlens + n + 1), first), T)
    return first, stop


# %% [markdown]
# ## The simplest kernel
#
# Start with unpacking, padded on the left. Fill the output with zeros, and then launch $S$ programs for each sequence.
# Program $t$ copies token $t$, if the sequence has that many. A length must also fit the padded row, so we clamp it
# once more, to $S$. The tile is one token. Its size `BM` is $M$ rounded up to a power of two. (In such names B stands
# for block, not batch.) In memory, channel $m$ of token $t$ is element $tM + m$.
#
# We need a program for each pair $(n, t)$. Grids can have up to three axes, but the second and third stop at 65,535. So
# whatever grows with the number of tokens goes on the first axis, and we take the id apart with `//` and `%`.


# %% tags=["checks"] module="sequences.packing"
@jit
def copy_token_kernel(
    x_ptr: tl.tensor, y_ptr: tl.tensor, cu_seqlens: tl.tensor, S: tl.int64, T: tl.int64, M: tl.int64, BM: tl.constexpr
) -> None:
    program = tl.program_id(0).to(tl.int64)
    n, t = program // S, program % S
    first, stop = sequence_bounds(cu_seqlens, n, T)
    length = tl.minimum(stop - first, S)
    if t < length:
        s = S - length + t
        m = tl.arange(0, BM)
        tl.store(y_ptr + (n * S + s) * M + m, tl.load(x_ptr + (first + t) * M + m, mask=m < M), mask=m < M)


def unpack_simply(x: Tensor, cu_seqlens: Tensor, desired_shape: Sequence[int]) -> Tensor:
    N, S, M = desired_shape
    y = x.new_zeros(N, S, M)
    copy_token_kernel[(N * S,)](x, y, cu_seqlens, S, len(x), M, next_power_of_2(M))
    return y


# %%
lab.assert_close(unpack_simply(packed, cu_seqlens, (3, 5, 4)), unpack_sequence_ref(packed, cu_seqlens))

# %% [markdown]
# ## The kernel that ships
#
# That kernel has two weaknesses. The real tokens' places are written twice, first with zeros. And the tile follows the
# width of a token, so a tensor of token ids, with $M = 1$, would get a whole program for each element.
#
# Both go away if we forget about tokens. A sequence is one unbroken run of elements in either layout, so packing it is
# a plain copy with a shift. We cut each padded row of $SM$ elements into blocks. If the row begins with `padding` empty
# places, its element `i` is element `j = i - padding * M` of the sequence, and is real if `j` falls inside that. Take
# $S = 5$, $M = 2$ and three tokens, padded on the left. Then `j` runs from −4 to 5, and the six elements from 0 on are
# real. When unpacking, a masked load with `other=0` supplies the zeros, and every place is written exactly once.
#
# Triton compiles a kernel afresh for each value of a `constexpr`. That suits $M$, which is fixed for a model. It also
# pays: a 16-byte fetch must start at a multiple of 16 bytes, and from $M$ the compiler can tell whether every token
# does.
#
# By default Triton also compiles separate versions according to whether each ordinary integer is a multiple of 16. But
# lengths change with every batch and should never cause a compile, which is what `do_not_specialize` asks.


# %% tags=["ops"] module="sequences.packing"
@jit(do_not_specialize=["S", "T"])
def pack_kernel(
    padded_ptr: tl.tensor,
    packed_ptr: tl.tensor,
    cu_seqlens: tl.tensor,
    S: tl.int64,
    T: tl.int64,
    M: tl.constexpr,
    BLOCK: tl.constexpr,
    LEFT: tl.constexpr,
    PACK: tl.constexpr,
) -> None:
    program, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(S * M, BLOCK)
    n, i = program // blocks, program % blocks * BLOCK + tl.arange(0, BLOCK)
    first, stop = sequence_bounds(cu_seqlens, n, T)
    length = tl.minimum(stop - first, S)
    padding = (S - length) if LEFT else 0
    j = i - padding * M
    real = (j >= 0) & (j < length * M)
    padded, packed = padded_ptr + n * S * M + i, packed_ptr + first * M + j
    if PACK:
        tl.store(packed, tl.load(padded, mask=real), mask=real)
    else:
        tl.store(padded, tl.load(packed, mask=real, other=0), mask=i < S * M)


def move(padded: Tensor, packed: Tensor, cu_seqlens: Tensor, *, left: bool, pack: bool) -> None:
    N, S, M, block = padded.shape[0], padded.shape[1], math.prod(padded.shape[2:]), 4096
    pack_kernel[(N * cdiv(S * M, block),)](
        padded, packed, cu_seqlens.contiguous(), S, packed.shape[0], M, block, left, pack
    )


# %% [markdown]
# ## Clearing the tail
#
# No program writes the tail of a packed result, and `new_empty` hands out memory as it was left. So the tail would hold
# pieces of some earlier tensor. Starting from `new_zeros` would cost a whole pass, even with no tail, and the host
# cannot clear only the tail, since it does not know where that begins.
#
# So a small kernel does it, here and in every later operator on packed sequences. A few programs, two for each SM, read
# the last bound, and take turns at the blocks after it, in a loop over `tl.range`, a kernel's `range`. With no tail
# that runs no times, and the launch costs microseconds. One launch serves a tuple of tensors: `tl.static_range` is
# unrolled when compiled, so it can index a tuple.


# %% tags=["ops"] module="common.varlen"
@jit(do_not_specialize=["N", "T"])
def clear_tail_kernel(
    ptrs: tl.tuple, channels: tl.tuple, cu_seqlens: tl.tensor, N: tl.int64, T: tl.int64, BLOCK: tl.constexpr
) -> None:
    tail = tl.minimum(tl.maximum(tl.load(cu_seqlens + N), 0), T)
    program = tl.program_id(0).to(tl.int64)
    for which in tl.static_range(len(ptrs)):
        M = channels[which]
        for start in tl.range(tail * M + program * BLOCK, T * M, tl.num_programs(0) * BLOCK):
            i = start + tl.arange(0, BLOCK)
            tl.store(ptrs[which] + i, 0, mask=i < T * M)


def clear_tail(cu_seqlens: Tensor | None, *results: Tensor) -> None:
    """Zero the tokens after the last bound, in contiguous `[1, T, ...]` tensors. Empty ones are skipped."""
    if cu_seqlens is None or is_traced(cu_seqlens):
        return
    tensors = tuple(each for each in results if each.numel())
    if not tensors:
        return
    N, T, block = cu_seqlens.shape[0] - 1, tensors[0].shape[1], 2048
    channels = tuple(each.numel() // T for each in tensors)
    programs = min(cdiv(T * max(channels), block), 2 * count_sms(cu_seqlens))
    clear_tail_kernel[(programs,)](tensors, channels, cu_seqlens.contiguous(), N, T, block)


# %% [markdown]
# ## The operators
#
# Each operator first settles the size of its output, in one of three ways.
#
# 1. The caller gave the size. `check_bounds` then raises for bad bounds on the CPU, where looking is free, and does
#    nothing on a GPU.
# 2. `torch.compile` is rehearsing the operator on tensors that have shapes but no data, which `is_traced` detects. We
#    hand it a placeholder, `unknown_size()`.
# 3. Otherwise `read_lengths` waits for the bounds, and checks them on any device.


# %% tags=["ops"] module="sequences.packing"
@operator
def pack(x: Tensor, cu_seqlens: Tensor, left: bool, T: int | None) -> Tensor:
    x, may_have_tail = x.contiguous(), T is not None
    if T is not None:
        check_bounds(cu_seqlens, total=T, longest=x.shape[1])
    elif is_traced(cu_seqlens):
        T = unknown_size()
    else:
        T = sum(read_lengths(cu_seqlens, longest=x.shape[1]))
    y = x.new_empty((T, *x.shape[2:]))
    move(x, y, cu_seqlens, left=left, pack=True)
    if may_have_tail:
        clear_tail(cu_seqlens, y[None])
    return y


@operator
def unpack(x: Tensor, cu_seqlens: Tensor, left: bool, S: int | None) -> Tensor:
    x = x.contiguous()
    if S is not None:
        check_bounds(cu_seqlens, total=x.shape[0], longest=S)
    elif is_traced(cu_seqlens):
        S = unknown_size()
    else:
        S = max(read_lengths(cu_seqlens, total=x.shape[0]), default=0)
    y = x.new_empty((cu_seqlens.shape[0] - 1, S, *x.shape[1:]))
    move(y, x, cu_seqlens, left=left, pack=False)
    return y


# %% [markdown]
# Each is the other's backward, as we derived. A gradient has the shape of its input, and `call` remembers the shapes of
# tensors that were not saved. So a backward pass never waits.


# %% tags=["ops"] module="sequences.packing"
@pack.backward(saving=["cu_seqlens"])
def pack_gradients(call: Call, dy: Tensor) -> dict[str, Tensor]:
    return {"x": unpack(dy, call.cu_seqlens, call.left, call.x.shape[1])}


@unpack.backward(saving=["cu_seqlens"])
def unpack_gradients(call: Call, dy: Tensor) -> dict[str, Tensor]:
    return {"x": pack(dy, call.cu_seqlens, call.left, call.x.shape[0])}


# %% [markdown]
# The public functions, `pack_sequence` and `unpack_sequence`, check everything that shapes can tell. Nothing is
# computed, so integers and booleans may be packed too, such as token ids and masks.


# %% fold="The public functions, and the checks of their arguments" tags=["api"] module="sequences.packing"
def pack_sequence(x: Tensor, cu_seqlens: Tensor, padding_side: str = "left", *, total: int | None = None) -> Tensor:
    """Drop the padding, and join the sequences end to end.

    Args:
        x: `[N, S, ...]`, of a floating, integer or boolean dtype.
        cu_seqlens: The `[N + 1]` bounds that the sequences will have in the result.
        padding_side: Where `x` is padded, `"left"` or `"right"`.
        total: The result's length, as an integer: the number of real tokens, or more for a tail of zeros. Without
            it, the host waits for the GPU to read `cu_seqlens`.

    Returns:
        `[total, ...]`.
    """
    require_tensor("x", x, "N S ...", dtypes=COPYABLE)
    require_cu_seqlens(cu_seqlens, x.device)
    require_choice("padding_side", padding_side, ("left", "right"))
    if cu_seqlens.shape[0] != x.shape[0] + 1:
        raise ValueError(f"cu_seqlens has {cu_seqlens.shape[0]} bounds; expected one more than x's {x.shape[0]} rows")
    if total is not None:
        total = require_integer("total", total, at_least=0)
    return pack(x, cu_seqlens, padding_side == "left", total)


def unpack_sequence(
    x: Tensor, cu_seqlens: Tensor, padding_side: str = "left", desired_shape: Sequence[int] | None = None
) -> Tensor:
    """Give each packed sequence a row of its own, padded with zeros.

    Args:
        x: `[total, ...]`, of a floating, integer or boolean dtype.
        cu_seqlens: The `[N + 1]` bounds of the sequences in `x`.
        padding_side: Where to pad, `"left"` or `"right"`.
        desired_shape: The result's shape. Without it, S is the longest length, and the host waits for the GPU.

    Returns:
        `[N, S, ...]`.
    """
    require_tensor("x", x, "total ...", dtypes=COPYABLE)
    require_cu_seqlens(cu_seqlens, x.device)
    require_choice("padding_side", padding_side, ("left", "right"))
    if desired_shape is None:
        return unpack(x, cu_seqlens, padding_side == "left", None)
    N, rest = cu_seqlens.shape[0] - 1, tuple(x.shape[1:])
    is_shape = isinstance(desired_shape, tuple | list) and len(desired_shape) >= 2
    if not is_shape or desired_shape[0] != N or tuple(desired_shape[2:]) != rest:
        raise ValueError(
            f"desired_shape is {desired_shape!r}; expected the tuple ({', '.join(map(str, (N, 'S', *rest)))})"
        )
    S = require_integer("desired_shape[1]", desired_shape[1], at_least=0)
    return unpack(x, cu_seqlens, padding_side == "left", S)


# %% [markdown]
# That leaves `prepare_lens`, which turns bounds back into lengths. It is an elementwise kernel like those of the first
# chapter, which loads the same tensor twice, one place apart.


# %% tags=["ops"] module="sequences.packing"
@jit(do_not_specialize=["N"])
def lengths_kernel(cu_seqlens: tl.tensor, lengths_ptr: tl.tensor, N: tl.int64, BLOCK: tl.constexpr) -> None:
    n = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    lengths = tl.load(cu_seqlens + n + 1, mask=n < N) - tl.load(cu_seqlens + n, mask=n < N)
    tl.store(lengths_ptr + n, lengths, mask=n < N)


@operator
def lengths_between(cu_seqlens: Tensor) -> Tensor:
    check_bounds(cu_seqlens)
    N, block = cu_seqlens.shape[0] - 1, 1024
    lengths = cu_seqlens.new_empty(N)
    lengths_kernel[(cdiv(N, block),)](cu_seqlens.contiguous(), lengths, N, block)
    return lengths


# %% tags=["api"] module="sequences.packing"
def prepare_lens(cu_seqlens: Tensor) -> Tensor:
    """The length of each packed sequence.

    Args:
        cu_seqlens: `[N + 1]` bounds, int32 or int64.

    Returns:
        `[N]`, with the dtype of `cu_seqlens`.
    """
    require_cu_seqlens(cu_seqlens)
    return lengths_between(cu_seqlens)


# %% [markdown]
# ## Checks
#
# A copy should be exact, so the tolerance is zero. The cases include empty sequences at either end, a row with no
# padding, rows that span several blocks, and tokens with no channel axis. The lengths also need a case with more than
# a block of sequences. And a tail may be long, short or missing, or begin at a bound that makes no sense.


# %% tags=["checks"] module="sequences.packing"
@lab.check(
    lab.case(lengths=[3, 5, 2], S=5, token=(4,), side="left", dtype=torch.float32),
    lab.case(lengths=[0, 70, 0, 1, 0], S=73, token=(3, 50), side="left", dtype=torch.bfloat16),
    lab.case(lengths=[0, 70, 0, 1, 0], S=73, token=(3, 50), side="right", dtype=torch.float16),
    lab.case(lengths=[5000, 17], S=5000, token=(), side="left", dtype=torch.int64),
    lab.case(lengths=[4, 9], S=11, token=(), side="right", dtype=torch.bool),
    lab.full_size(lengths=range(256, 4097, 256), S=4096, token=(2048,), side="left", dtype=torch.bfloat16),
    lab.full_size(lengths=range(1, 3000, 7), S=3001, token=(3, 5), side="right", dtype=torch.float32),
)
def packing_matches_reference(
    lengths: list[int], S: int, token: tuple[int, ...], side: str, dtype: torch.dtype
) -> None:
    padded = (9 * lab.randn(len(lengths), S, *token)).round().to(dtype)
    common: dict[str, Any] = {"cu_seqlens": lab.bounds_of(lengths), "padding_side": side}
    packed = pack_sequence_ref(padded, **common)
    for total in (None, sum(lengths), sum(lengths) + 3):
        lab.assert_matches_reference(pack_sequence, pack_sequence_ref, tolerance=0, x=padded, total=total, **common)
    for shape in (None, padded.shape):
        lab.assert_matches_reference(
            unpack_sequence, unpack_sequence_ref, tolerance=0, x=packed, desired_shape=shape, **common
        )
    assert prepare_lens(common["cu_seqlens"]).tolist() == list(lengths)


@lab.check()
def packing_passes_gradcheck() -> None:
    cu_seqlens = lab.bounds_of([2, 0, 3])
    lab.assert_gradcheck(pack_sequence, x=lab.randn(3, 4, 2, dtype=torch.float64), cu_seqlens=cu_seqlens)
    lab.assert_gradcheck(unpack_sequence, x=lab.randn(5, 2, dtype=torch.float64), cu_seqlens=cu_seqlens)


# %% tags=["checks"] module="sequences.packing"
@lab.check()
def lengths_fill_several_blocks() -> None:
    lengths = torch.randint(9, (1030,)).tolist()
    assert prepare_lens(lab.bounds_of(lengths)).tolist() == lengths


@lab.check(lab.case(end=0), lab.case(end=7), lab.case(end=100), lab.case(end=-5), lab.case(end=2**40))
def only_the_tail_is_cleared(end: int) -> None:
    tensors = lab.randn(1, 100, 3, 50), lab.randn(1, 100, dtype=torch.bfloat16)
    expected = [each.clone() for each in tensors]
    clear_tail(torch.tensor([0, 0, end], device=lab.DEVICE), *tensors)
    for actual, wanted in zip(tensors, expected, strict=True):
        wanted[:, max(end, 0) :] = 0
        lab.assert_close(actual, wanted, tolerance=0)


# %%
lab.run(packing_matches_reference, packing_passes_gradcheck, lengths_fill_several_blocks, only_the_tail_is_cleared)

# %% [markdown]
# The empty sequences earn their place. With padding on the left it is natural to take the last `length` tokens of a row
# as `row[-length:]`. But `row[-0:]` is the whole row.


# %%
def pack_by_slicing(x, cu_seqlens):
    return torch.cat([row[-length:] for row, length in zip(x, cu_seqlens.diff().tolist(), strict=True)])


with lab.rejected():
    lab.assert_matches_reference(pack_by_slicing, pack_sequence_ref, x=padded, cu_seqlens=lab.bounds_of([3, 0, 2]))


# %% tags=["checks"] module="sequences.packing"
@lab.example(prepare_lens, prepare_lens_ref)
def prepare_lens_example(sample: lab.Sample) -> dict[str, Any]:
    return {"cu_seqlens": sample.bounds()}


@lab.example(pack_sequence, pack_sequence_ref, reads_bounds=lambda arguments: arguments["total"] is None)
def pack_example(sample: lab.Sample) -> dict[str, Any]:
    x = sample.per_sequence(max(sample.lengths, default=0) + sample.choose(0, 3), sample.H, sample.D)
    side, total = sample.choose("left", "right"), sample.choose(None, sum(sample.lengths))
    return {"x": x, "cu_seqlens": sample.bounds(), "padding_side": side, "total": total}


@lab.example(unpack_sequence, unpack_sequence_ref, reads_bounds=lambda arguments: arguments["desired_shape"] is None)
def unpack_example(sample: lab.Sample) -> dict[str, Any]:
    x = sample.tokens(sample.H, sample.D).flatten(0, 1)
    shape = sample.choose(None, (len(sample.lengths), max(sample.lengths, default=0) + 3, sample.H, sample.D))
    return {
        "x": x,
        "cu_seqlens": sample.bounds(),
        "padding_side": sample.choose("left", "right"),
        "desired_shape": shape,
    }


# %% [markdown]
# ## Performance
#
# First the kernel alone. We unpack 16 sequences, whose lengths rise evenly to $S$, into a shape that is given, so that
# nothing has to wait. The peers now include *fla*, the established library of these kernels.


# %% tags=["checks"] module="sequences.packing"
def rising_lengths(S: int) -> list[int]:
    return [S * n // 16 for n in range(1, 17)]


@lab.benchmark("Unpacking into 16 × S × 2048", sizes=[256, 1024, 4096, 16384, 40960])
def unpack_speed(S: int = 4096) -> lab.Workload:
    x = lab.randn(sum(rising_lengths(S)), 2048, dtype=torch.bfloat16)
    return lab.Workload(
        unpack_sequence,
        unpack_sequence_ref,
        {"x": x, "cu_seqlens": lab.bounds_of(rising_lengths(S)), "desired_shape": (16, S, 2048)},
        least_bytes=x.nbytes + 16 * S * 2048 * x.itemsize,
        peers=lab.installed_peer("fla.ops.utils.pack", "unpack_sequence") | lab.torch_peers(unpack_sequence_ref),
        alternatives={"zeros, then copy": unpack_simply},
    )


# %%
lab.show(unpack_speed)

# %% [markdown]
# On large tensors, writing each place once takes us to the floor. The simple kernel writes the real tokens' places
# twice, which is about a third more bytes here, and it is slower by about that much.
#
# Next we time packing, forward and backward, with and without the wait, against the fastest plain PyTorch that we know.
# One can also hide the wait: launch first, into room for all the padded places, and shrink the result once $T$ is
# known. `fetch` starts copying the bounds to the host, and gives a function that waits for that copy alone.


# %% tags=["checks"] module="sequences.packing"
class PackFirst(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cu_seqlens: Tensor) -> Tensor:
        ctx.bounds, ctx.S = cu_seqlens, x.shape[1]
        bounds, y = fetch(cu_seqlens), torch.empty_like(x.flatten(0, 1))
        move(x, y, cu_seqlens, left=True, pack=True)
        return y.resize_(int(bounds()[-1]), *x.shape[2:])

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return unpack(dy, ctx.bounds, True, ctx.S), None


def pack_by_index(x: Tensor, cu_seqlens: Tensor) -> Tensor:
    places = real_tokens(cu_seqlens, x.shape[1], "left").flatten().nonzero()[:, 0]
    return x.flatten(0, 1).index_select(0, places)


@lab.benchmark(
    "Packing 16 × S × 2048, forward and backward",
    sizes=[256, 1024, 4096, 16384, 40960],
    target=lab.FasterThan(1.7, "fla"),
    variants={"odd lengths": {"S": 4099}},
)
def pack_speed(S: int = 4096) -> lab.Workload:
    x, T = lab.randn(16, S, 2048, dtype=torch.bfloat16), sum(rising_lengths(S))
    return lab.Workload(
        pack_sequence,
        pack_sequence_ref,
        {"x": x, "cu_seqlens": lab.bounds_of(rising_lengths(S))},
        least_bytes=3 * T * 2048 * x.itemsize + x.nbytes,
        backward=True,
        peers=lab.installed_peer("fla.ops.utils.pack", "pack_sequence") | lab.torch_peers(pack_by_index),
        alternatives={
            "total given": lambda **arguments: pack_sequence(**arguments, total=T),
            "launch first": lambda x, cu_seqlens: PackFirst.apply(x, cu_seqlens),
        },
    )


# %%
lab.show(pack_speed)

# %% [markdown]
# "Total given" runs the same two kernels as we do. The whole gap between its curve and ours is the wait: the time that
# the GPU stands idle while the host reads $T$, allocates and launches. It is a fixed cost, so it fades as the tensors
# grow, but a model that paid it in every layer would feel it. Launching first wins much of it back, but the result then
# holds as much memory as the padded input, for as long as it lives. That would undo the point of packing, so we ship
# `total` instead.
#
# Two things under the table are new. A *variant* times our operator on an awkward input, such as odd lengths, and
# compares the cost of a token. A *target* is a speed that the project set itself. This one is out of reach: fla takes
# about 1.5 times the floor, so no kernel can be 1.7 times as fast as fla.
#
# ## Takeaways
#
# - Packed (varlen) sequences lie end to end, and `cu_seqlens` holds their $N + 1$ bounds.
# - The backward of a linear operator is its transpose, and saves no input.
# - Reading a GPU tensor on the host stalls the GPU. Let kernels read the bounds, and clamp what they read.
#
# ## Exercises
#
# **1.** To classify a document, a model reads only its last token. Write a kernel that copies each sequence's last
# token from a packed `x`, `[T, M]`, into `y`, `[N, M]`. An empty sequence gets zeros. The grid has $N$ programs, and
# `BM` is at least $M$. How would you launch the backward pass, and what would it do?


# %%
# The checker of exercise 1. Run it before the cell below.
@lab.exercise(hint="`sequence_bounds` stops one place after the last token. A load and a store need not share a mask.")
def last_tokens(kernel):
    x, y = lab.randn(12, 5), lab.unwritten(4, 5)
    kernel[(4,)](x, y, lab.bounds_of([3, 0, 1, 6]), 12, 5, BM=8)
    lab.assert_close(y, torch.stack([x[2], 0 * x[0], x[3], x[9]]), name="y")


# %% tags=["exercise"]
@jit
def my_last_token_kernel(x_ptr, y_ptr, cu_seqlens, T, M, BM: tl.constexpr):
    # Find this program's sequence. Load its last token, or zeros if it has none, and store that in y.
    pass


last_tokens.attempt(my_last_token_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# For an empty sequence, `stop - 1` is another's token, or lies before the tensor, so the load is masked. The backward
# is the transpose: on the same grid, it copies each row of $dy$ to that token's place in zeros, if there is one.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 1, in code
@jit
def last_token_kernel(x_ptr, y_ptr, cu_seqlens, T, M, BM: tl.constexpr):
    n, m = tl.program_id(0).to(tl.int64), tl.arange(0, BM)
    first, stop = sequence_bounds(cu_seqlens, n, T)
    token = tl.load(x_ptr + (stop.to(tl.int64) - 1) * M + m, mask=(m < M) & (first < stop), other=0)
    tl.store(y_ptr + n * M + m, token, mask=m < M)


last_tokens.verify(last_token_kernel)

# %% [markdown]
# ## Sources
#
# - The `cu_seqlens` format is the one that Tri Dao's flash-attention uses; its
#   [`bert_padding.py`](https://github.com/Dao-AILab/flash-attention/blob/main/flash_attn/bert_padding.py) converts to
#   and from it by indexing.
# - The three operators' names and arguments are those of [fla](https://github.com/fla-org/flash-linear-attention), in
#   `fla/ops/utils`, apart from `total`.
# - Kundu and others,
#   [Enhancing Training Efficiency Using Packing with Flash Attention](https://arxiv.org/abs/2407.09105), measure
#   what packing gains over padding.
