# Extracted from chapters/3_delta_rules/03_delta_rule.py, chapters/3_delta_rules/04_conditioning.py. Edit there, and run
# `fla-book extract`.
"""The table of each token's factors within its chunk."""

from typing import Any, NamedTuple

from fla_book.ops.recurrences.decay import sums_in_base_two
from fla_book.ops.recurrences.delta.gates import Gates
from fla_book.ops.recurrences.windows import Span
from fla_book.runtime import jit
from fla_book.runtime.stand_ins import tl


class Table(NamedTuple):
    corner: Any
    length: Any
    t: Any
    live: Any


@jit
def open_table(ptr: tl.tensor, chunk: Span, h: tl.tensor, H: tl.constexpr, ROWS: tl.constexpr) -> Table:
    """h is one head, or a row of them if the chunk's t is a column."""
    corner = ptr + (chunk.first * H + h * chunk.length) * ROWS
    return Table(corner, chunk.length, chunk.t, (chunk.t < chunk.length) & (h < H))


@jit
def load_row(table: Table, ROW: tl.constexpr) -> tl.tensor:
    return tl.load(table.corner + ROW * table.length + table.t, mask=table.live, other=0)


@jit
def store_row(table: Table, ROW: tl.constexpr, row: tl.tensor) -> None:
    tl.store(table.corner + ROW * table.length + table.t, row, mask=table.live)


F_K, F_Q, Z_K, G_HIGH, G_LOW, BETA_K, RHO_K, RHO_Q, RATE, GAIN, FACTORS = (tl.constexpr(row) for row in range(11))


@jit
def store_factors(table: Table, gates: Gates, rho_q: tl.tensor, rho_k: tl.tensor) -> None:
    """Each argument has a row for each token, and a column for each head or one for all."""
    ACC: tl.constexpr = gates.g.dtype
    G, after = sums_in_base_two(gates.g)
    high, z = G.to(ACC), tl.exp2(after.to(ACC))
    store_row(table, F_K, tl.exp2(high) * rho_k)
    store_row(table, F_Q, tl.exp2(high) * rho_q)
    store_row(table, Z_K, z * gates.beta * rho_k)
    store_row(table, G_HIGH, high)
    store_row(table, G_LOW, (G - high).to(ACC))
    store_row(table, BETA_K, gates.beta * rho_k)
    store_row(table, RHO_K, rho_k)
    store_row(table, RHO_Q, rho_q)
    store_row(table, GAIN, z)  # overwritten later. With only one use of z, Triton 3.6 fails to compile the cumsum.


@jit
def load_tau(table: Table) -> tl.tensor:
    return tl.exp2(tl.load(table.corner + G_HIGH * table.length + (table.length - 1)))


@jit
def pair_decays(table: Table, READERS: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    """E, with its readers along the axis `READERS`, and its writers along the other."""
    high, low = load_row(table, G_HIGH), load_row(table, G_LOW)
    t, s = tl.expand_dims(table.t, 1 - READERS), tl.expand_dims(table.t, READERS)
    between = tl.expand_dims(high, 1 - READERS) - tl.expand_dims(high, READERS)
    between += tl.expand_dims(low, 1 - READERS) - tl.expand_dims(low, READERS)
    return tl.where((s <= t) & (t < table.length), tl.exp2(between) if GATED else 1, 0).to(high.dtype)


@jit
def one_token_late(table: Table) -> Table:
    return Table(table.corner, table.length, table.t - 1, table.live & (table.t > 0))
