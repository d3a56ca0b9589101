# Extracted from chapters/5_layers_and_losses/10_token_shift.py. Edit there, and run `fla-book extract`.
"""The token shift."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fla_book.ops.common.memory import load, slot_and_channels, store_if_wanted
from fla_book.ops.common.reductions import store_partial, sum_partials
from fla_book.ops.common.strips import allocate_partials, strip_grid, strip_tile
from fla_book.ops.common.varlen import clear_tail, count_sequences, count_slots, each_sequence, find_chunk
from fla_book.ops.common.varlen import sequence_bounds
from fla_book.runtime import Call, accumulator, allocate, cdiv, check_bounds, contiguous, is_traced, jit, operator
from fla_book.runtime import require_flag, require_sequences, require_shape, require_tensor, sliced, unless_empty
from fla_book.runtime import with_halo
from fla_book.runtime.stand_ins import tl


def shift_batch(x: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
    with torch.autocast("cpu", enabled=False):  # under it, cat refuses the other 16-bit dtype
        rows = torch.cat([cache[:, None], x], dim=1)
    return (rows[:, :-1] - x).to(x.dtype), rows[:, -1].to(x.dtype, copy=True)


def token_shift_ref(
    x: Tensor, cu_seqlens: Tensor | None = None, cache: Tensor | None = None, output_cache: bool = False
) -> Any:
    """`token_shift` in plain PyTorch."""
    cache = x.new_zeros(count_sequences(x, cu_seqlens), x.shape[2]) if cache is None else cache.flatten(1)
    delta, last = each_sequence(shift_batch, [x], cache, cu_seqlens)
    return (delta, last) if output_cache else delta


@jit
def own_row(ptr: tl.tensor, n: tl.tensor, d: tl.tensor, D: tl.constexpr, ACC: tl.constexpr) -> tl.tensor:
    """Sequence n's row of an optional `[N, D]` tensor."""
    return tl.zeros(d.shape, ACC) if ptr is None else load(ptr, n * D + d, d < D, ACC)


@jit
def load_or(ptr: tl.tensor, at: tl.tensor, inside: tl.tensor, exists: tl.tensor, otherwise: tl.tensor) -> tl.tensor:
    return tl.where(exists, load(ptr, at, inside & exists, otherwise.dtype), otherwise)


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
