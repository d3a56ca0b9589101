# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Token shift
#
# **Needs:** [Finding a chunk](../1_triton/03_finding_chunks.py); [The RWKV-7 block, and its six mixes](08_mixing.py).
#
# Both halves of [RWKV-7's block](08_mixing.py) begin by comparing each token with the one before it, as RWKV-4 and
# RWKV-6 did. That is a single subtraction, and all the interest lies at the edges. A sequence's first token has no
# neighbour, unless the sequence is the continuation of an earlier call. So this operator has a state that goes in and
# comes out, like that of [linear attention](../2_linear_attention/01_recurrent_form.py).

# %%
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP16, FP32, in_pieces
from fla_book.ops.common.memory import load, slot_and_channels, store_if_wanted
from fla_book.ops.common.reductions import store_partial, sum_partials
from fla_book.ops.common.strips import allocate_partials, strip_grid, strip_tile
from fla_book.ops.common.varlen import (
    clear_tail,
    count_sequences,
    count_slots,
    each_sequence,
    find_chunk,
    sequence_bounds,
)
from fla_book.ops.sequences.global_cumsum import chunk_global_cumsum
from fla_book.runtime import (
    Call,
    accumulator,
    allocate,
    cdiv,
    check_bounds,
    contiguous,
    is_traced,
    jit,
    operator,
    require_flag,
    require_sequences,
    require_shape,
    require_tensor,
    sliced,
    unless_empty,
    with_halo,
)

# %% [markdown]
# ## The problem
#
# For a sequence of $L$ tokens, each a row of $D$ features, we want
#
# $$
# \delta_t = x_{t-1} - x_t \qquad \text{for } t = 0, \dots, L - 1 .
# $$
#
# This mentions $x_{-1}$. At the start of a text it is zero. But when a model generates, each call brings one new token,
# and $x_{-1}$ is the token of the call before. So the caller may pass it in, as the *cache*, and gets back $x_{L-1}$ to
# pass next time.
#
# It helps to picture the cache as standing in front of the sequence, making $L + 1$ rows. All but the last of these are
# the previous tokens, and the last is the new cache. An empty sequence then needs no rule of its own: its only row is
# the cache, which comes straight back.

# %% tags=["figure"]
lab.draw_boxes(
    "Three packed sequences, one empty, each behind its cache; their differences, and their new caches",
    {
        "Sequences of 3, 0 and 2 tokens, each behind its cache": [
            *(lab.Boxes([1]), lab.Boxes([4, 6, 5], 0), lab.GAP),
            *(lab.Boxes([7]), lab.GAP),
            *(lab.Boxes([2]), lab.Boxes([2, 9], 2)),
        ],
        "δ is a box's left neighbour minus itself": [
            *(lab.Boxes([""]), lab.Boxes(["−3", "−2", 1], 0), lab.GAP),
            *(lab.Boxes([""]), lab.GAP),
            *(lab.Boxes([""]), lab.Boxes([0, "−7"], 2)),
        ],
        "The new cache is each group's last box": [
            *(lab.Boxes([5], 0, width=4), lab.GAP),
            *(lab.Boxes([7], 1), lab.GAP),
            lab.Boxes([9], 2, width=3),
        ],
    },
)

# %% [markdown]
# We write the reference for an ordinary batch, and [`each_sequence`](../2_linear_attention/03_states.py) runs it on
# each of the packed sequences in turn.


# %% tags=["ops"] module="layers.token_shift"
def shift_batch(x: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
    with torch.autocast("cpu", enabled=False):  # under it, cat refuses the other 16-bit dtype
        rows = torch.cat([cache[:, None], x], dim=1)
    return (rows[:, :-1] - x).to(x.dtype), rows[:, -1].to(x.dtype, copy=True)


# %% tags=["api"] module="layers.token_shift"
def token_shift_ref(
    x: Tensor, cu_seqlens: Tensor | None = None, cache: Tensor | None = None, output_cache: bool = False
) -> Any:
    """`token_shift` in plain PyTorch."""
    cache = x.new_zeros(count_sequences(x, cu_seqlens), x.shape[2]) if cache is None else cache.flatten(1)
    delta, last = each_sequence(shift_batch, [x], cache, cu_seqlens)
    return (delta, last) if output_cache else delta


# %%
x, cache = torch.tensor([4.0, 6, 5, 2, 9]).view(1, 5, 1), torch.tensor([[1.0], [7], [2]])
delta, last = token_shift_ref(x, torch.tensor([0, 3, 3, 5]), cache, output_cache=True)
assert delta.flatten().tolist() == [-3, -2, 1, 0, -7]
assert last.flatten().tolist() == [5, 7, 9]

# %% [markdown]
# The [six mixes](08_mixing.py) take $\delta$ as a tensor, so for them we write it out. But
# [channel mixing](11_channel_mixing.py) uses $\delta$ only once, in $x + \mu\, \delta$, and we can save it a kernel and
# several passes by doing that here. So our kernel takes an optional $\mu$. Its output $y$ is $x + \mu\, \delta$ if
# there is one, and $\delta$ if not.
#
# ## The backward pass
#
# Given $d\delta$, look at where each of the $L + 1$ rows was used. Row $t$ was subtracted in $\delta_t$, and added in
# $\delta_{t+1}$:
#
# $$
# dx_t = d\delta_{t+1} - d\delta_t .
# $$
#
# The transpose of looking back is looking ahead. The two ends each lack one of these terms. The cache was never
# subtracted, so its gradient is $d\delta_0$. The last row has no $\delta_L$, but it was returned as the new cache,
# whose upstream gradient, `dlast`, takes the missing term's place. So let us simply call that gradient $d\delta_L$.
# Then the formulas hold at both ends, and for an empty sequence too.
#
# With the mix, $d\delta_t = \mu\, dy_t$ for $t < L$, and $dx_t$ gains a term $dy_t$, since $x_t$ also goes straight
# into $y_t$. As before, $d\mu = \sum_t \delta_t\, dy_t$.

# %%
x, cache, mu = (lab.randn(*shape, dtype=torch.float64).requires_grad_() for shape in [(1, 5, 3), (1, 3), (3,)])
dy, dlast = lab.randn(1, 5, 3, dtype=torch.float64), lab.randn(1, 3, dtype=torch.float64)
delta, last = shift_batch(x, cache)
dx, dcache, dmu = torch.autograd.grad((x + mu * delta, last), (x, cache, mu), (dy, dlast))

ddelta = torch.cat([mu * dy, dlast[:, None]], dim=1)
lab.assert_close(dx, dy + ddelta[:, 1:] - ddelta[:, :-1])
lab.assert_close(dcache, ddelta[:, 0])
lab.assert_close(dmu, (delta * dy).sum((0, 1)))

# %% [markdown]
# ## The cost
#
# Each direction reads one tensor and writes one, so the floor is four passes. With the mix, $d\mu$ needs $x$ too, which
# makes five.
#
# ## The kernels
#
# Triton cannot slide a tile by one row. Instead we load it twice, the second time from addresses one row earlier. That
# looks like an extra pass, but is not. The GPU keeps recently read bytes on the chip, in its L1 and L2 caches (no
# relation of our `cache`), and all but one row of the second tile has only just been fetched.
#
# A program takes one [chunk](../1_triton/03_finding_chunks.py) of `BT` tokens in one strip, so a tile never spans two
# sequences. The row before a sequence's first token belongs to another sequence, and must not be read at all.
# Multiplying it by zero would not do, as it might hold NaN. So `load_or` loads a row only where it `exists`, and
# elsewhere takes a stand-in, which here is the cache.


# %% tags=["ops"] module="layers.token_shift"
@jit
def own_row(ptr: tl.tensor, n: tl.tensor, d: tl.tensor, D: tl.constexpr, ACC: tl.constexpr) -> tl.tensor:
    """Sequence n's row of an optional `[N, D]` tensor."""
    return tl.zeros(d.shape, ACC) if ptr is None else load(ptr, n * D + d, d < D, ACC)


@jit
def load_or(ptr: tl.tensor, at: tl.tensor, inside: tl.tensor, exists: tl.tensor, otherwise: tl.tensor) -> tl.tensor:
    return tl.where(exists, load(ptr, at, inside & exists, otherwise.dtype), otherwise)


# %% [markdown]
# Someone must also write the new cache. We give that job to the program of chunk 0, because every packed sequence owns
# that slot, even an empty one.


# %% tags=["ops"] module="layers.token_shift"
@jit(do_not_specialize=["N", "T"])
def token_shift_kernel(
    x_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    mu_ptr: tl.tensor,
    y_ptr: tl.tensor,
    last_ptr: tl.tensor,
    cu_seqlens: tl.tensor,
    N: tl.int64,
    T: tl.int64,
    D: tl.constexpr,
    BT: tl.constexpr,
    BD: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    slot, columns = slot_and_channels(D, BD)
    n, c, start, end = find_chunk(slot, cu_seqlens, N, T, BT)
    first, stop = sequence_bounds(cu_seqlens, n, T)
    t, d = start + tl.arange(0, BT)[:, None], columns[None, :]
    at, inside = t * D + d, (t < end) & (d < D)

    x, cache = load(x_ptr, at, inside, ACC), own_row(cache_ptr, n, d, D, ACC)
    delta = load_or(x_ptr, at - D, inside, t > first, cache) - x
    tl.store(y_ptr + at, delta if mu_ptr is None else x + load(mu_ptr, d, d < D, ACC) * delta, mask=inside)
    if c == 0:
        store_if_wanted(last_ptr, n * D + d, load_or(x_ptr, (stop - 1) * D + d, d < D, stop > first, cache), d < D)


# %% [markdown]
# The backward is the forward's mirror image. Its second load is one row later, and gives `ahead`, which is
# $d\delta_{t+1}$. Beyond the sequence's end, `dlast` stands in. For the sake of $d\mu$, its programs take turns at the
# slots, as [the mixes'](08_mixing.py) did at their tiles.


# %% tags=["ops"] module="layers.token_shift"
@jit(do_not_specialize=["slots", "N", "T"])
def token_shift_backward_kernel(
    x_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    mu_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    dlast_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    dcache_ptr: tl.tensor,
    dmu_ptr: tl.tensor,
    cu_seqlens: tl.tensor,
    slots: tl.int64,
    N: tl.int64,
    T: tl.int64,
    D: tl.constexpr,
    BT: tl.constexpr,
    BD: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    d = tl.program_id(1).to(tl.int64) * BD + tl.arange(0, BD)[None, :]
    mu, dmu = 1 if mu_ptr is None else load(mu_ptr, d, d < D, ACC), tl.zeros([1, BD], ACC)
    for slot in tl.range(tl.program_id(0).to(tl.int64), slots, tl.num_programs(0)):
        n, c, start, end = find_chunk(slot, cu_seqlens, N, T, BT)
        first, stop = sequence_bounds(cu_seqlens, n, T)
        t = start + tl.arange(0, BT)[:, None]
        at, inside = t * D + d, (t < end) & (d < D)

        dy, dlast = load(dy_ptr, at, inside, ACC), own_row(dlast_ptr, n, d, D, ACC)
        ahead = tl.where(t + 1 < stop, mu * load(dy_ptr, at + D, inside & (t + 1 < stop), ACC), dlast)
        if dmu_ptr is not None:
            previous = load_or(x_ptr, at - D, inside, t > first, own_row(cache_ptr, n, d, D, ACC))
            dmu += tl.sum(tl.where(inside, (previous - load(x_ptr, at, inside, ACC)) * dy, 0), axis=0, keep_dims=True)
        store_if_wanted(dx_ptr, at, ahead - dy if mu_ptr is None else dy + ahead - mu * dy, inside)
        if c == 0:
            ddelta_0 = mu * load(dy_ptr, first * D + d, (d < D) & (stop > first), ACC)
            store_if_wanted(dcache_ptr, n * D + d, tl.where(stop > first, ddelta_0, dlast), d < D)
    store_partial(dmu_ptr, dmu, d, D)


# %% [markdown]
# ### Joining PyTorch
#
# The tile is four times as large as that of the six mixes, so that the search for its chunk is shared by more tokens.
#
# An ordinary batch with $T = 0$ has no slots at all, and yet its caches must come back. So we describe it as packed
# sequences, all empty, which do own a slot each.


# %% tags=["ops"] module="layers.token_shift"
SHIFT_TILE = 4096


def bounds_with_slots(x: Tensor, cu_seqlens: Tensor | None) -> Tensor | None:
    is_empty_batch = cu_seqlens is None and x.shape[1] == 0
    return x.new_zeros(x.shape[0] + 1, dtype=torch.int64) if is_empty_batch else contiguous(cu_seqlens)


@operator
def shift(
    x: Tensor, cache: Tensor | None, mu: Tensor | None, cu_seqlens: Tensor | None, dtype: torch.dtype, keep_last: bool
) -> tuple[Tensor, Tensor]:
    N, (_, T, D) = count_sequences(x, cu_seqlens), x.shape
    check_bounds(cu_seqlens, total=T)
    y, last = x.new_empty(x.shape, dtype=dtype), allocate(x, (N, D), x.dtype if keep_last else None)
    if not is_traced(x):
        bounds, (BT, BD) = bounds_with_slots(x, cu_seqlens), strip_tile(D, SHIFT_TILE)
        pointers = *map(contiguous, (x, cache, mu)), y, *unless_empty(last), bounds
        token_shift_kernel[(count_slots(x, bounds, BT) * cdiv(D, BD),)](
            *pointers, N, T, D, BT, BD, accumulator(x.dtype)
        )
        clear_tail(cu_seqlens, y)
    return y, last


# %% [markdown]
# The plain shift is linear, so its backward needs nothing but the bounds. Only $d\mu$ makes it keep $x$.


# %% tags=["ops"] module="layers.token_shift"
class ShiftDtypes(NamedTuple):
    dx: torch.dtype | None
    dcache: torch.dtype | None
    dmu: torch.dtype | None


@operator
def shift_backward(
    x: Tensor | None,
    cache: Tensor | None,
    mu: Tensor | None,
    cu_seqlens: Tensor | None,
    dy: Tensor,
    dlast: Tensor | None,
    dtypes: ShiftDtypes,
) -> tuple[Tensor, Tensor, Tensor]:
    N, (_, T, D) = count_sequences(dy, cu_seqlens), dy.shape
    dx, dcache = allocate(dy, dy.shape, dtypes.dx), allocate(dy, (N, D), dtypes.dcache)
    dmu = allocate(dy, (D,), dtypes.dmu)
    if not is_traced(dy):
        bounds, (BT, BD) = bounds_with_slots(dy, cu_seqlens), strip_tile(D, SHIFT_TILE)
        slots = count_slots(dy, bounds, BT)
        grid = strip_grid(dy, slots, cdiv(D, BD), per_sm=8)
        partials = allocate_partials(dmu, grid[0])
        pointers = *map(contiguous, (x, cache, mu, dy, dlast)), *unless_empty(dx, dcache, partials), bounds
        token_shift_backward_kernel[grid](*pointers, slots, N, T, D, BT, BD, accumulator(dy.dtype))
        sum_partials(partials, dmu)
        clear_tail(cu_seqlens, dx)
    return dx, dcache, dmu


def needed_for_shift(call: Call) -> list[str]:
    return ["mu", "cu_seqlens", *(["x", "cache"] if "mu" in call.wanted else [])]


@shift.backward(saving=needed_for_shift, outputs=["y", "last"])
def shift_gradients(call: Call, dy: Tensor | None, dlast: Any) -> dict[str, Tensor]:
    names = "x", "cache", "mu"
    dtypes = ShiftDtypes(*call.gradient_dtypes(*names))
    x, cache = (call.x, call.cache) if "mu" in call.wanted else (None, None)
    dy = dlast.new_zeros(call.y.shape, dtype=call.y.dtype) if dy is None else dy
    gradients = shift_backward(x, cache, call.mu, call.cu_seqlens, dy, dlast if call.keep_last else None, dtypes)
    return dict(zip(names, gradients, strict=True))


def checked_cache(name: str, cache: Tensor | None, x: Tensor, cu_seqlens: Tensor | None) -> Tensor | None:
    """Checks the input and its cache, and returns the cache as `[N, D]`."""
    require_tensor("x", x, "B T D")
    require_sequences("x", x, cu_seqlens)
    if cache is None:
        return None
    N, D = count_sequences(x, cu_seqlens), x.shape[2]
    require_shape(name, cache, (N, D), "a token for each sequence", x.device, also=(N, 1, D))
    return cache.flatten(1)


# %% [markdown]
# With a `process_group`, each GPU holds [a slice of the tokens](../6_models/09_context_parallelism.py). The last token
# of the slice before is then its cache, and `with_halo` fetches that.


# %% tags=["api"] module="layers.token_shift"
@sliced("x", initial="cache", keep_final="output_cache")
def token_shift(
    x: Tensor,
    cu_seqlens: Tensor | None = None,
    cache: Tensor | None = None,
    output_cache: bool = False,
    *,
    process_group: Any = None,
) -> Any:
    """The previous token minus each token: `x[t − 1] − x[t]`.

    Args:
        x: `[B, T, D]`.
        cu_seqlens: The `[N + 1]` bounds of packed sequences. B is then 1.
        cache: `[N, D]` or `[N, 1, D]`, the token before each sequence. Without it, that token is zero.
        output_cache: Also return each sequence's last token, as `[N, D]`. An empty sequence returns its cache.
        process_group: Each of its ranks passes an equal slice of the T axis, in order. `cu_seqlens` and both caches
            describe the whole.

    Returns:
        A tensor like `x`, or the pair of that and the new cache, which has the dtype of `x`.
    """
    cache = checked_cache("cache", cache, x, cu_seqlens)
    require_flag("output_cache", output_cache)
    if process_group is not None:
        states = None if cache is None else cache[..., None]
        x, states = with_halo(x, states, count_sequences(x, cu_seqlens), 1, process_group)
        cache = states[..., 0]
    delta, last = shift(x, cache, None, cu_seqlens, x.dtype, output_cache)
    return (delta, last) if output_cache else delta


# %% [markdown]
# ## Checks
#
# The cases put empty sequences first, last and in between, and have sequences that end exactly where a tile does. The
# option of a mix is checked in the next chapter, which uses it.


# %% tags=["checks"] module="layers.token_shift"
def shift_inputs(shape: tuple[int, ...], dtype: torch.dtype, lengths: list[int] | None) -> dict[str, Any]:
    x, cu_seqlens = lab.sequences(shape, dtype, lengths)
    return {"x": x, "cu_seqlens": cu_seqlens, "cache": lab.randn(count_sequences(x, cu_seqlens), shape[2], dtype=dtype)}


@lab.check(
    lab.case(shape=(2, 70, 100)),
    lab.case(shape=(2, 0, 5)),
    lab.case(shape=(3, 1, 1100), dtype=BF16),
    lab.case(shape=(1, 256, 64), lengths=[128, 0, 128], dtype=FP16),
    lab.case(shape=(1, 40, 600), lengths=[0, 16, 1, 23, 0, 0]),
    lab.case(shape=(1, 40, 600), lengths=[17, 0, 23], cache=None),
    lab.full_size(shape=(8, 4096, 4096), dtype=BF16),
    lab.full_size(shape=(2, 65540, 3)),
    lab.full_size(shape=(1, 44850, 768), lengths=range(300)),
)
def shift_matches_reference(
    shape: tuple[int, ...], dtype: torch.dtype = FP32, lengths: list[int] | None = None, **changes: Any
) -> None:
    inputs = shift_inputs(shape, dtype, lengths) | changes
    lab.assert_matches_reference(token_shift, token_shift_ref, **inputs, output_cache=True)


@lab.check(lab.case(lengths=None), lab.case(lengths=[5, 0, 6]))
def shift_passes_gradcheck(lengths: list[int] | None) -> None:
    lab.assert_gradcheck(token_shift, **shift_inputs((1, 11, 3), torch.float64, lengths), output_cache=True)


# %% [markdown]
# As with every operator that has a state, a stream fed in pieces must equal the whole.
# [`in_pieces`](../2_linear_attention/03_states.py) cuts it up, and hands the cache on. Gradients flow back through the
# cache, so they must match too.


# %% tags=["checks"] module="layers.token_shift"
@lab.check()
def shift_streams() -> None:
    streamed, inputs = in_pieces(token_shift, [4, 1, 0, 6], ["x"], "cache"), shift_inputs((2, 11, 8), FP32, None)
    lab.assert_matches_reference(streamed, token_shift_ref, **inputs, output_cache=True)


# %%
lab.run(shift_matches_reference, shift_passes_gradcheck, shift_streams)

# %% [markdown]
# The classic mistake is to shift a packed row as if it were one sequence. Then each text's first token sees the end of
# an unrelated one. It is one token in thousands, and a model would train without complaint.


# %%
def ignores_bounds(x, cu_seqlens):
    return token_shift_ref(x)


with lab.rejected():
    x, cu_seqlens = lab.sequences((1, 8192, 16), BF16, [5000, 3192])
    lab.assert_matches_reference(ignores_bounds, token_shift_ref, x=x, cu_seqlens=cu_seqlens)


# %% tags=["checks"] module="layers.token_shift"
@lab.example(token_shift, token_shift_ref)
def shift_example(sample: lab.Sample) -> dict[str, Any]:
    D = sample.H * sample.D
    cache = sample.choose(None, sample.per_sequence(D), sample.per_sequence(1, D))
    options = {"cu_seqlens": sample.cu_seqlens(), "cache": cache, "output_cache": sample.choose(False, True)}
    return {"x": sample.tokens(D)} | options


# %% [markdown]
# ## Performance
#
# PyTorch's entry pads the tensor by a row and subtracts.


# %% tags=["checks"] module="layers.token_shift"
def shift_by_padding(x: Tensor) -> Tensor:
    return torch.nn.functional.pad(x, (0, 0, 1, -1)) - x


@lab.benchmark(
    "Token shift, forward and backward, 8 × T × 4096",
    sizes=[256, 1024, 4096, 16384, 40960],
    variants={"packed sequences": {"packed": True}, "an odd length": {"T": 4099}},
    decodes=True,
)
def shift_speed(T: int = 4096, packed: bool = False) -> lab.Workload:
    x, cu_seqlens = lab.batch((8, T, 4096), BF16, packed)
    return lab.Workload(
        token_shift,
        token_shift_ref,
        {"x": x} | ({"cu_seqlens": cu_seqlens} if packed else {}),
        least_bytes=4 * x.nbytes,
        backward=True,
        peers=lab.installed_peer("fla.modules.token_shift", "token_shift") | lab.torch_peers(shift_by_padding),
    )


# %%
lab.show(shift_speed)

# %% [markdown]
# On large tensors we are within about 7% of the four-pass floor, so the second load is indeed almost free. Packed
# sequences cost next to nothing more. fla is about 5% ahead. So is `torch.compile`, with a formula that knows neither
# bounds nor a cache. On the left the time is the host's, and there the peers are ahead.
#
# ## Takeaways
#
# - Treat the state as one more row in front of the sequence, and its gradient as one more behind. The edges and the
#   empty sequence then follow from the general formula.
# - Loading a tile twice costs little if the two loads are close together in time.
# - Check a stateful operator by feeding it a stream in pieces, with gradients.
#
# ## Exercises
#
# **1.** Token shift has an inverse. Which operator of this book is it?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# The differences telescope: $x_t = x_{-1} - \sum_{s \le t} \delta_s$. So it is the
# [global cumulative sum](../1_triton/05_global_cumsum.py), with a scale of −1, plus the cache if there was one.
#
# </details>

# %% tags=["solution"]
# The solution to exercise 1, in code
x, cu_seqlens = lab.sequences((1, 13, 2), lengths=[6, 0, 7])
lab.assert_close(chunk_global_cumsum(token_shift(x, cu_seqlens), cu_seqlens=cu_seqlens, scale=-1), x)

# %% [markdown]
# **2.** Why not return the new cache as the view `x[:, -1]`, with no copy?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# A view keeps all of $x$ alive, so a server that had read a long prompt would hold its activations for as long as the
# conversation lasts. It also has no answer for an empty sequence, and packed sequences' last tokens are not evenly
# spaced, so no view describes them.
#
# </details>
#
# **3.** Write a shift by *two* tokens, $y_t = x_{t-2}$, for packed sequences. `x` and `y` are `[T, D]`. The cache and
# the new cache, `last`, are `[N, 2, D]`, with the older row first. The grid has a program for each sequence, whose
# $L + 2$ rows fit in one tile. A sequence may have one token, or none.


# %%
# The checker of exercise 3. Run it before the cell below.
@lab.exercise(hint="Put the cache in front of the sequence. Which of those rows are y, and which the new cache?")
def shift_by_two(kernel):
    lengths, D = [5, 1, 0, 6, 2], 12
    x, cache, y, last = lab.randn(14, D), lab.randn(5, 2, D), lab.unwritten(14, D), lab.unwritten(5, 2, D)
    kernel[(5,)](x, cache, y, last, lab.bounds_of(lengths), D, BT=8, BD=16)
    rows = [torch.cat(pair) for pair in zip(cache, x.split(lengths), strict=True)]
    lab.assert_close(y, torch.cat([each[:-2] for each in rows]), name="y")
    lab.assert_close(last, torch.stack([each[-2:] for each in rows]), name="last")


# %% tags=["exercise"]
@jit
def my_shift_by_two_kernel(x_ptr, cache_ptr, y_ptr, last_ptr, cu_seqlens, D, BT: tl.constexpr, BD: tl.constexpr):
    n, i, d = tl.program_id(0).to(tl.int64), tl.arange(0, BT)[:, None], tl.arange(0, BD)[None, :]
    first, stop = tl.load(cu_seqlens + n), tl.load(cu_seqlens + n + 1)
    # Build one tile, whose row i comes from the cache or from x.
    # Store some of its rows to y, and the others to last.


shift_by_two.attempt(my_shift_by_two_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# The first $L$ rows are $y$, and the last two are the new cache. Short and empty sequences need no rule of their own.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 3, in code
@jit
def shift_by_two_kernel(x_ptr, cache_ptr, y_ptr, last_ptr, cu_seqlens, D, BT: tl.constexpr, BD: tl.constexpr):
    n, i, d = tl.program_id(0).to(tl.int64), tl.arange(0, BT)[:, None], tl.arange(0, BD)[None, :]
    first, stop = tl.load(cu_seqlens + n), tl.load(cu_seqlens + n + 1)
    L = stop - first
    cache = load(cache_ptr, (2 * n + i) * D + d, (i < 2) & (d < D), tl.float32)
    rows = load_or(x_ptr, (first + i - 2) * D + d, (i < L + 2) & (d < D), i >= 2, cache)
    tl.store(y_ptr + (first + i) * D + d, rows, mask=(i < L) & (d < D))
    tl.store(last_ptr + (2 * n + i - L) * D + d, rows, mask=(i >= L) & (i < L + 2) & (d < D))


shift_by_two.verify(shift_by_two_kernel)

# %% [markdown]
# ## Sources
#
# - Token shift is part of [RWKV-LM](https://github.com/BlinkDL/RWKV-LM), the code of Peng and others, *RWKV:
#   Reinventing RNNs for the Transformer Era*. The operator's arguments are those of `fla/modules/token_shift/ops.py` in
#   [fla](https://github.com/fla-org/flash-linear-attention).
