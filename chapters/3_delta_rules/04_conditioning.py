# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # When a chunk magnifies its rounding errors
#
# **Needs:** [The delta rule, by chunks](03_delta_rule.py).
#
# The tensor cores take 16-bit operands, so the shipped kernels round $X$, and all that it multiplies. That is nearly
# always harmless. This chapter finds the chunks in which it is not, and writes a slow and exact way through them, for
# [the chain](05_delta_chain.py) to fall back on.

# %%
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP32
from fla_book.checks.recurrences.delta.wy import chunk_matrices
from fla_book.ops.common.memory import load, store_if_wanted
from fla_book.ops.common.numerics import matmul
from fla_book.ops.common.reductions import diagonal
from fla_book.ops.common.varlen import count_sequences, count_slots
from fla_book.ops.recurrences.delta.factors import (
    BETA_K,
    FACTORS,
    G_HIGH,
    G_LOW,
    GAIN,
    RATE,
    RHO_K,
    RHO_Q,
    Table,
    load_row,
    load_tau,
    open_table,
    store_row,
)
from fla_book.ops.recurrences.delta.gates import DeltaInputs
from fla_book.ops.recurrences.delta.reference import chunk_gated_delta_rule_ref
from fla_book.ops.recurrences.delta.wy import Delta, Prepared, allocate_wy, group_size, prepared_from, run_wy
from fla_book.ops.recurrences.driver import Outputs
from fla_book.ops.recurrences.tiles import tile_side
from fla_book.ops.recurrences.windows import Span, open_window, own_span, read_tile, span_of
from fla_book.runtime import cdiv, contiguous, jit

# %% [markdown]
# ## The problem
#
# Take a key of length one, and no decay. A step multiplies what the state holds under that key by $1 - \beta$, and then
# adds $\beta$ times the new value. At $\beta = 1$ the old contents are erased, along with any rounding error in them.
# At $\beta = 2$ they only change sign. Models that allow negative eigenvalues want just that, since a sign that flips
# can count modulo two. But then nothing is ever forgotten, and rounding errors are not either.
#
# We can see this in $X$. Since $e = X\, (v - f_k \odot (k\, S))$, the entry $X_{ts}$ says how much of $v_s$ shows in
# $e_t$. Here is the last row of $X$ for eight tokens with one key.


# %%
def inverse_for(k, beta):
    """X for these keys and one rate, with no decay."""
    rates = torch.full_like(k[:, :1], beta)
    _, A = chunk_matrices(k, k, 0 * rates, rates)
    return torch.linalg.inv(torch.eye(len(k)).to(A) + A)


one_key = lab.randn(1, 128, dtype=torch.float64).expand(64, 128)

# %% tags=["figure"]
lab.draw_boxes(
    "With a rate of 1, a row of X has two entries. With 1.5 they die away, and with 2 they alternate for ever",
    {
        f"β = {beta}": [
            lab.Boxes([f"{round(x, 2) + 0:g}"], 1 if abs(x) > 0.2 else None, width=1.5)
            for x in inverse_for(one_key[:8], beta)[-1].tolist()
        ]
        for beta in (1, 1.5, 2)
    },
)

# %% [markdown]
# At $\beta = 2$ the state grows, so every row of what $X$ multiplies holds the same large part, $k\, S$. The
# alternating signs nearly cancel that part. They do not cancel its rounding errors, which go into the next state, and
# stay there.
#
# ## The gain
#
# Suppose that each number which $X$ multiplies is off by an independent amount, of size $\delta$. Such amounts
# add by their squares, so row $t$ of the result is off by $\delta \sqrt{\sum_s X_{ts}^2}$. We call the mean of those
# sums of squares the chunk's *gain*. The WY kernel stored it in the table, under `GAIN`.
#
# $$
# \text{gain} = \frac{1}{C} \sum_{t, s} X_{ts}^2 .
# $$
#
# How large can it be? Follow $k_t$ back in time through the steps before it. Let $x$ be what is left of it on reaching
# token $s$, so that $x$ starts as $k_t$, and each step changes it to $x - \beta\, (k_s \cdot x)\, k_s$. The state is
# multiplied by the same matrices, in the other order. Token $s$ adds $\beta\, k_s v_s^\top$ to it, so token $t$ reads
# $\beta\, (k_s \cdot x)\, v_s$. Since $e_t$ subtracts that read, $X_{ts} = -\beta\, (k_s \cdot x)$ for $s < t$. Now
# square the step:
#
# $$
# \lVert x - \beta\, (k_s \cdot x)\, k_s \rVert^2 = \lVert x \rVert^2 - \beta\, (2 - \beta)\, (k_s \cdot x)^2 .
# $$
#
# So each step takes $X_{ts}^2\, (2 - \beta) / \beta$ away from $\lVert x \rVert^2$, which began as 1 and cannot fall
# below 0. With the 1 on the diagonal of $X$, that bounds each row, and so their mean:
#
# $$
# \text{gain} \le 1 + \frac{\beta}{2 - \beta} .
# $$
#
# This holds for any keys of length one. If the rates differ, take the largest. A decay only takes more from $x$.
# We check both identities on the last row, with keys that overlap.

# %%
keys = torch.nn.functional.normalize(lab.randn(64, 128, dtype=torch.float64) + one_key)
X, x = inverse_for(keys, 1.7), keys[-1]
for s in reversed(range(63)):
    lab.assert_close(X[-1, s], -1.7 * (keys[s] @ x), tolerance=1e-8)
    x = x - 1.7 * (keys[s] @ x) * keys[s]
lab.assert_close(X[-1, :-1].square().sum() * (2 - 1.7) / 1.7, 1 - x @ x)

# %% [markdown]
# A repeated key comes near the bound, until the chunk's length limits it. Random keys of 128 features stay far below
# it, since each step then takes little from $x$. Random keys of 32 or fewer overlap more, and may not.

# %%
kinds = {"one key": one_key, "random keys": torch.randn_like(one_key)}
for beta in (1, 1.5, 1.9, 1.99):
    gains = {kind: float(inverse_for(k, beta).square().sum()) / 64 for kind, k in kinds.items()}
    assert max(gains.values()) <= 1 + beta / (2 - beta)
    print(
        f"β = {beta}: bound {1 + beta / (2 - beta):.1f}",
        *(f"{kind} {gain:.1f}" for kind, gain in gains.items()),
        sep=", ",
    )

# %% [markdown]
# A system that magnifies rounding errors is called *ill-conditioned*. We draw the line at a gain of 4, where they
# double. By the bound, a chunk of unit keys can cross it only with rates above 1.5. So a model with the norm and a
# plain sigmoid never does.


# %% tags=["ops"] module="recurrences.triangular.conditioning"
@jit
def is_ill_conditioned(gain: tl.tensor) -> tl.tensor:
    return ~(gain <= 4)  # true for a NaN too


# %% [markdown]
# ## Errors that are kept
#
# The gain sees one chunk. With 32 keys in turn and $\beta = 2$, it is below 4. Yet each chunk adds its small error to
# the state, and no later step takes any away. Independent errors grow as the square root of their number. But these
# chunks are alike, so they tend to err alike, and then the error grows faster. Here we round nothing but $X$, always to
# the nearest, and carry a state through more and more such chunks.

# %%
keys = torch.nn.functional.normalize(lab.randn(32, 128, dtype=torch.float64)).repeat(2, 1)
X, S = inverse_for(keys, 2), keys[:8].T
assert X.square().sum() / 64 < 4
exact, rounded = (torch.eye(128).to(X) - 2 * keys.T @ each @ keys for each in (X, X.to(BF16).double()))
for chunks in (8, 32, 128):
    error = (rounded.matrix_power(chunks) - exact.matrix_power(chunks)) @ S
    print(f"After {chunks} chunks: {error.norm() / S.norm():.1%}")

# %% [markdown]
# [Dithering](03_delta_rule.py#Rounding-the-inverse) by the chunk's number cures most of that, but nothing stops the
# slower growth. So we need a second test. If each chunk adds something to a squared error, and removes a share of what
# was there, then the error settles near
#
# $$
# \text{kept} = \frac{\text{added}}{\text{share removed}} .
# $$
#
# We estimate both for the error that the state holds under one key, $k_t$. Let $c_{ts}$ be the cosine between two keys,
# and let $\beta$ include its key's squared length, as `RATE` does.
#
# - Step $s$ writes $\beta_s$ times a rounded number under $k_s$. Seen from $k_t$ that is $\beta_s\, c_{ts}$ times the
#   rounding, so it adds $\beta_s^2\, c_{ts}^2$.
# - It removes a share $\beta_s\, (2 - \beta_s)\, c_{ts}^2$, as it did of $x$ above. But a key can erase its own
#   direction only once. So we divide by `repeats`, which is the sum of those shares as seen from $k_s$ itself.
# - The decay removes $1 - \tau^2$, which is about $-2 \ln \tau$.
#
# With different keys, one rate and no decay, kept is $\beta / (2 - \beta)$, as in the bound. We draw this line at 40,
# where outputs in `bfloat16` err by about 2%. It takes a rate above 1.95, which we call *reflecting*. Even then, a
# little decay usually keeps a chunk below the line, and so do ordinary steps with many different keys.
#
# Without its decays and mask, $A$ has the rates on its diagonal, and $A_{ts} A_{st} = \beta_t\, \beta_s\, c_{ts}^2$.
# That is `shared`. So `added` and `removed` both come out $\beta_t$ times too large, which leaves their ratio right.


# %% tags=["ops"] module="recurrences.triangular.conditioning"
MOST_KEPT = tl.constexpr(40)
REFLECTING = tl.constexpr(1.95)


@jit
def keeps_its_errors(A: tl.tensor, log_tau: tl.tensor) -> tl.tensor:
    """A has no decays and no mask."""
    rates, shared = diagonal(A), A * A.T
    added = tl.sum(shared * rates[None, :], axis=1)
    repeats = tl.maximum(tl.sum(shared * (2 - rates)[:, None], axis=0) / rates, 1)
    erased = tl.where(rates > 0, (2 - rates) / repeats, 0)
    removed = tl.sum(shared * erased[None, :], axis=1) - 2 * log_tau * rates
    return tl.max(tl.where(rates > REFLECTING, added - MOST_KEPT * removed, 0)) > 0


# %% [markdown]
# The WY kernel has no registers to spare for this test: merely holding its code makes that kernel 8% to 20% slower. So
# a small kernel follows it. A program reads the rates of one chunk for eight heads, and usually that is all. If a chunk
# keeps its errors, the program sets its gain to infinity, and from then on it counts as ill-conditioned. The host skips
# the launch in `float32`, whose errors are too small to matter, and where it knows that no rate is above 1.


# %% tags=["ops"] module="recurrences.delta.wy"
@jit(do_not_specialize=["N", "T"])
def delta_rule_kept_errors_kernel(
    prepared: tl.tuple,
    cu_seqlens: tl.tensor,
    N: tl.int64,
    T: tl.int64,
    H: tl.constexpr,
    GROUP: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    C: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    chunk, _, part = own_span(cu_seqlens, N, T, (H + HEADS - 1) // HEADS, C)
    heads = part * HEADS + tl.arange(0, HEADS)[None, :]
    tables = open_table(prepared.factors, Span(chunk.first, chunk.length, chunk.t[:, None]), heads, H, FACTORS)
    if tl.max(load_row(tables, RATE)) > REFLECTING:
        for h in tl.range(part * HEADS, tl.minimum(part * HEADS + HEADS, H), num_stages=1):
            k = read_tile(open_window(prepared.k, prepared.k_stride, chunk, h // GROUP, K, BK), 0, 0)
            table = open_table(prepared.factors, chunk, h, H, FACTORS)
            A = load_row(table, RHO_K)[:, None] * matmul(k, k.T, k.dtype) * load_row(table, BETA_K)[None, :]
            if keeps_its_errors(A, tl.log(load_tau(table))):
                store_row(table, GAIN, float("inf"))


def prepare_chunks(inputs: DeltaInputs, prepared: Prepared, cu_seqlens: Tensor | None, options: Delta) -> None:
    """Fills `prepared` with all that a chain needs."""
    run_wy(inputs, prepared, cu_seqlens, options)
    k, v, heads = inputs.k, inputs.v, 8
    if v.itemsize > 2 or (options.normalise and options.beta_top == 1):
        return
    (_, T, H, C), K = prepared.X.shape, k.shape[3]
    where = contiguous(cu_seqlens), count_sequences(v, cu_seqlens), T
    delta_rule_kept_errors_kernel[(count_slots(v, cu_seqlens, C) * cdiv(H, heads),)](
        prepared, *where, H, group_size(k, v), heads, K, C, tile_side(K), num_warps=4 if C == 64 else 2
    )


# %% [markdown]
# ## The cost
#
# The recurrence itself needs no $X$, and can run in `float32` with no matmul at all. But it takes 64 steps in turn,
# where a chunk takes five matmuls, so it is many times slower. We want it only for the chunks that need it.
#
# The host cannot choose, since it would have to wait for the gains. And a branch for each chunk would keep the compiler
# from fetching the next chunks early. So the chain will look for the next ill-conditioned chunk, run its fast loop up
# to there, take that chunk by steps, and look again. Usually it looks just once, and finds none.
#
# ## The kernels' parts
#
# ### Looking ahead
#
# A chain goes through a [span](../2_linear_attention/11_windows.py#Windows-for-any-shape) of tokens, and in the
# backward pass it begins at the end. So we number the chunks in the order in which it takes them. The search reads the
# gains of 512 chunks at once, which is enough for 32,768 tokens. For that, it opens 512 tables. Every column of a table
# holds the same gain, so it reads column 0, and `live` leaves out the chunks past the end.


# %% tags=["ops"] module="recurrences.delta.steps"
@jit
def nth_chunk(span: Span, count: tl.tensor, REVERSE: tl.constexpr) -> Span:
    """The chunk that a chain takes after `count` others."""
    C: tl.constexpr = span.t.shape[0]
    row = C * (tl.cdiv(span.length, C) - 1 - count if REVERSE else count)
    return Span(span.first + row, tl.minimum(span.length - row, C), span.t)


@jit
def next_ill_conditioned(
    factors_ptr: tl.tensor, span: Span, done: tl.tensor, h: tl.tensor, H: tl.constexpr, REVERSE: tl.constexpr
) -> tl.tensor:
    """The first count from `done` on whose chunk is ill-conditioned. If there is none, the number of chunks."""
    chunks = tl.cdiv(span.length, span.t.shape[0])
    found, searched = chunks, done
    while searched < found:
        counts = searched + tl.arange(0, 512)
        each = nth_chunk(span, counts, REVERSE)
        tables = open_table(factors_ptr, Span(each.first, each.length, t=0), h, H, FACTORS)
        gains = load_row(Table(tables.corner, tables.length, t=0, live=counts < chunks), GAIN)
        found = tl.min(tl.where(is_ill_conditioned(gains), counts, chunks))
        searched += 512
    return found


# %% [markdown]
# ### A token at a time
#
# For a chunk of one token, [the chunk's formulas](03_delta_rule.py#The-norm-is-a-factor) become the recurrence, with
# the norm as a factor. The state first decays, and then
#
# $$
# \begin{aligned}
# e &= v - \rho_k\, S^\top k, \\
# S &\leftarrow S + \beta_k\, k\, e^\top, \\
# o &= \rho_q\, S^\top q .
# \end{aligned}
# $$
#
# All three factors are in the table. A token's own decay is its running sum $G$, less that of the token before.
# `one_token_late` shifts a table by a token, and reads zero before the first. `i` numbers the features of a key, and
# `j` those of a value that this program holds.


# %% tags=["ops"] module="recurrences.delta.factors"
@jit
def one_token_late(table: Table) -> Table:
    return Table(table.corner, table.length, table.t - 1, table.live & (table.t > 0))


# %% tags=["ops"] module="recurrences.delta.steps"
class Token(NamedTuple):
    q: Any  # these two are rows
    k: Any
    v: Any
    rho_q: Any
    rho_k: Any
    beta_k: Any
    decay: Any


@jit
def read_token(
    prepared: tl.tuple,
    chunk: Span,
    t: tl.tensor,
    h: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    H: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
) -> Token:
    ACC: tl.constexpr = prepared.factors.dtype.element_ty
    token, table = chunk.first + t, open_table(prepared.factors, Span(chunk.first, chunk.length, t), h, H, FACTORS)
    q = load(prepared.q, token * prepared.q_stride + h // GROUP * K + i, i < K, ACC)
    k = load(prepared.k, token * prepared.k_stride + h // GROUP * K + i, i < K, ACC)
    v = load(prepared.v, token * prepared.v_stride + h * V + j, j < V, ACC)
    before = one_token_late(table)
    g = (load_row(table, G_HIGH) - load_row(before, G_HIGH)) + (load_row(table, G_LOW) - load_row(before, G_LOW))
    rho_q, rho_k, beta_k = load_row(table, RHO_Q), load_row(table, RHO_K), load_row(table, BETA_K)
    return Token(q[None, :], k[None, :], v, rho_q, rho_k, beta_k, tl.exp2(g))


# %% [markdown]
# The chain will hold its state transposed, as `St`, so we do too. Among
# [a chain's `outputs`](../2_linear_attention/04_linear_attention.py#Through-the-chunks), `u` receives $e$ for the
# backward pass. This loop is rarely entered, so `disable_licm` keeps it from holding registers that the fast one needs.


# %% tags=["ops"] module="recurrences.delta.steps"
@jit
def delta_fwd_steps(
    St: tl.tensor,
    prepared: tl.tuple,
    outputs: tl.tuple,
    chunk: Span,
    h: tl.tensor,
    j: tl.tensor,
    H: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
) -> tl.tensor:
    """The columns j of a state, transposed, after the chunk's tokens."""
    for t in tl.range(0, chunk.length, disable_licm=True):
        token = read_token(prepared, chunk, t, h, tl.arange(0, St.shape[1]), j, H, GROUP, K, V)
        St *= token.decay
        e = token.v - token.rho_k * tl.sum(St * token.k, axis=1)
        St += (token.beta_k * e)[:, None] * token.k
        at = ((chunk.first + t) * H + h) * V + j
        store_if_wanted(outputs.o, at, token.rho_q * tl.sum(St * token.q, axis=1), j < V)
        store_if_wanted(outputs.u, at, e, j < V)
    return St


# %% [markdown]
# ## Checks
#
# A small kernel takes every chunk by steps. With two keys in turn and $\beta = 2$, nothing should be off but by the
# rounding of its output. The other case has a decay, and a group of two heads.


# %% tags=["checks"] module="recurrences.delta.steps"
@jit
def all_by_steps_kernel(
    prepared: tl.tuple, outputs: tl.tuple, T: tl.int32, H: tl.constexpr, K: tl.constexpr, C: tl.constexpr
) -> None:
    h, j = tl.program_id(0), tl.arange(0, K)
    span, St = span_of(0 * T, T, C), tl.zeros([K, K], tl.float32)
    for count in range(tl.cdiv(T, C)):
        St = delta_fwd_steps(St, prepared, outputs, nth_chunk(span, count, False), h, j, H, H, K, K)


def two_keys_in_turn(T: int, H: int, dtype: torch.dtype, beta: Any, g: Any = None) -> tuple[DeltaInputs, Prepared]:
    q, k = lab.randn(1, T, 1, 16, dtype=dtype), lab.randn(1, 2, 1, 16, dtype=dtype).repeat(1, T // 2, 1, 1)
    inputs = DeltaInputs(q, k, lab.randn(1, T, H, 16, dtype=dtype), g, beta)
    prepared = prepared_from(inputs, *allocate_wy(k, inputs.v))
    prepare_chunks(inputs, prepared, None, Delta(1.0, normalise=True))
    return inputs, prepared


@lab.check(lab.case(T=300, H=1, dtype=BF16, fades=False), lab.case(T=40, H=2, dtype=FP32, fades=True))
def steps_do_not_magnify(T: int, H: int, dtype: torch.dtype, fades: bool) -> None:
    g = -lab.randn(1, T, H).sigmoid() if fades else None
    inputs, prepared = two_keys_in_turn(T, H, dtype, torch.full((1, T, H), 2.0, device=lab.DEVICE), g)
    o = torch.empty_like(inputs.v)
    all_by_steps_kernel[(H,)](prepared, Outputs(o), T, H, 16, prepared.X.shape[3])
    arguments = inputs._asdict() | {"scale": 1.0, "use_qk_l2norm_in_kernel": True}
    (exact,) = lab.evaluate_exactly(chunk_gated_delta_rule_ref, arguments, None).values()
    lab.assert_close(o, exact, dtype=dtype)


# %% [markdown]
# For the search we have five chunks. The second and third have $\beta = 2$, the first has just under 1.5, and the
# others have 1. We ask for the next ill-conditioned one from every count, in both directions.


# %% tags=["checks"] module="recurrences.delta.steps"
@jit
def search_kernel(factors_ptr: tl.tensor, found_ptr: tl.tensor, T: tl.int32, REVERSE: tl.constexpr) -> None:
    done = tl.program_id(0)
    tl.store(found_ptr + done, next_ill_conditioned(factors_ptr, span_of(0 * T, T, 32), done, 0, 1, REVERSE))


@lab.check(lab.case(reverse=False, expected=[1, 1, 2, 5, 5]), lab.case(reverse=True, expected=[2, 2, 2, 3, 5]))
def the_search_finds_the_next(reverse: bool, expected: list[int]) -> None:
    beta = torch.tensor([1.49, 2, 2, 1, 1], device=lab.DEVICE).repeat_interleave(32)[:150].view(1, 150, 1)
    _, prepared = two_keys_in_turn(150, 1, BF16, beta)
    found = torch.empty(5, dtype=torch.int32, device=lab.DEVICE)
    search_kernel[(5,)](prepared.factors, found, 150, reverse)
    assert found.tolist() == expected


# %% [markdown]
# For the errors that are kept we take one chunk of different keys, whose gain is low. Each of ten heads has its own
# rates and decay, on one side of the line or the other. Half of the keys lie in one half of the features and half in
# the other, so a rate of 1 on every other key does nothing for the rest.


# %% tags=["checks"] module="recurrences.triangular.conditioning"
class Pattern(NamedTuple):
    rates: list[float]
    g: float
    is_ill: bool


PATTERNS = [
    Pattern([1], 0, is_ill=False),
    Pattern([1.94], 0, is_ill=False),
    Pattern([1.96], 0, is_ill=True),
    Pattern([2], -0.001, is_ill=True),
    Pattern([2], -0.004, is_ill=False),
    Pattern([2, 1], 0, is_ill=True),
    Pattern([2, *[1] * 31], 0, is_ill=False),
    Pattern([2, *[0] * 31], 0, is_ill=True),
    Pattern([0], 0, is_ill=False),
    Pattern([2], 0, is_ill=True),
]


def chunk_of_patterns() -> tuple[Tensor, Tensor, Tensor]:
    """Two heads of keys, and then the rates and the decays of ten heads."""
    k = lab.randn(1, 32, 2, 64)
    k[:, ::2, :, :32] = k[:, 1::2, :, 32:] = 0
    rates = k.new_tensor([each.rates * (32 // len(each.rates)) for each in PATTERNS])
    return k, rates.T[None].contiguous(), k.new_tensor([each.g for each in PATTERNS]).repeat(1, 32, 1)


# %% tags=["checks"] module="recurrences.delta.steps"
def gains_of_a_chunk(inputs: DeltaInputs, normalise: bool = True) -> Tensor:
    """One for each head."""
    prepared = prepared_from(inputs, *allocate_wy(inputs.k, inputs.v))
    prepare_chunks(inputs, prepared, None, Delta(1.0, normalise))
    return prepared.factors.view(inputs.v.shape[2], FACTORS.value, 32)[:, GAIN.value, 0]


@lab.check(lab.case(normalise=True), lab.case(normalise=False))
def kept_errors_are_found(normalise: bool) -> None:
    k, beta, g = chunk_of_patterns()
    k, v = k.to(BF16), lab.randn(1, 32, 10, 16, dtype=BF16)
    if not normalise:
        beta = beta / k.float().square().sum(3).repeat_interleave(5, dim=2)
    gains = gains_of_a_chunk(DeltaInputs(k, k, v, g, beta), normalise)
    assert (gains > 4).tolist() == [each.is_ill for each in PATTERNS]


@lab.check()
def the_last_of_many_heads_is_found() -> None:
    k, v = lab.randn(1, 32, 1, 64, dtype=BF16), lab.randn(1, 32, 17, 16, dtype=BF16)
    beta = torch.ones(1, 32, 17, device=lab.DEVICE)
    beta[..., -1] = 2
    gains = gains_of_a_chunk(DeltaInputs(k, k, v, None, beta))
    assert gains.isinf().tolist() == [False] * 16 + [True]


@lab.check()
def a_repeated_key_erases_only_once() -> None:
    k, beta = torch.eye(32, 64, device=lab.DEVICE), torch.full((1, 32, 1), 2.0, device=lab.DEVICE)
    k[7::8], beta[:, 7::8] = 0, 1
    k[7::8] = k.sum(0)
    k, v = k.to(BF16).view(1, 32, 1, 64), lab.randn(1, 32, 1, 16, dtype=BF16)
    assert gains_of_a_chunk(DeltaInputs(k, k, v, None, beta)).isinf()


# %%
lab.run(steps_do_not_magnify, the_search_finds_the_next)
lab.run(kept_errors_are_found, the_last_of_many_heads_is_found, a_repeated_key_erases_only_once)

# %% [markdown]
# Could dithering do it all, with no steps? No: suppose that we could make $X$ exactly, and round only what it
# multiplies. We choose large values whose $e$ is small, as a grown state would give. A single chunk then fails.

# %%
X, e = inverse_for(one_key, 2), lab.randn(64, 16, dtype=torch.float64)
v = torch.linalg.solve(X, e)
with lab.rejected():
    lab.assert_close((X @ v.to(BF16).double()).to(BF16), e, dtype=BF16)

# %% [markdown]
# The steps are slow. If every chunk needs them, the forward takes [eighteen times](05_delta_chain.py#Performance) as
# long. That is the price of a right answer, and only the chunks that fail a test pay it. The tests are cautious:
# the second assumes that a chunk's keys will come again.
#
# ## Takeaways
#
# - A rule forgets its rounding errors only as fast as it forgets its inputs.
# - The inverse tells how much one chunk magnifies errors. The rates and the decay tell how many chunks' errors add up.
# - A rare slow case need not slow the common one. Find it first, and run the fast loop up to it.
#
# ## Exercises
#
# **1.** What is the gain of a chunk of 64 tokens with one key, at $\beta = 2$, where the bound is infinite?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# Row $t$ has a 1, and $t$ entries of $\pm 2$. The mean of $t$ is 31.5, so the gain is $1 + 4 \times 31.5 = 127$.
#
# </details>

# %% tags=["solution"]
# The solution to exercise 1, in code
assert round(float(inverse_for(one_key, 2).square().sum()) / 64) == 127

# %% [markdown]
# **2.** Suppose that no gains had been stored. Write a kernel that finds each head's first ill-conditioned chunk from
# the inverses. `X` is `[H, chunks, 16, 16]`, and each head gets a program. Store the chunk's number in `found`, which
# is `[H]`, or store `chunks` if there is none. A gain of NaN counts as ill-conditioned.


# %%
# The checker of exercise 2. Run it before the cell below.
@lab.exercise(hint="The gain is a mean over the rows, not over the entries. Any comparison with NaN is false.")
def first_ill_conditioned(kernel):
    rates = [[1, 1.6, 1, 2, 1], [1, 1.5, 0.5, 1.5, 1], [1, 1, 1, 1, 2], [1, 1, 1, 1, 1]]
    key = lab.randn(1, 8).expand(16, 8)
    X = torch.stack([inverse_for(key, beta) for head in rates for beta in head]).view(4, 5, 16, 16)
    X[3, 0, 9, 3] = torch.nan
    found = torch.full((4,), -1, dtype=torch.int32, device=lab.DEVICE)
    kernel[(4,)](X, found, 5)
    lab.assert_close(found, found.new_tensor([1, 5, 4, 0]), name="found")


# %% tags=["exercise"]
@jit
def my_search_kernel(X_ptr, found_ptr, chunks):
    h, found = tl.program_id(0), chunks
    # For each chunk: load its 256 numbers, find its gain, and keep its number if it is the first to fail.
    tl.store(found_ptr + h, found)


first_ill_conditioned.attempt(my_search_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# Keep the smallest number that fails. This reads all of $X$ before the chain can start, where the table's gains cost
# one number for each chunk.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 2, in code
@jit
def first_ill_kernel(X_ptr, found_ptr, chunks):
    h, found = tl.program_id(0), chunks
    for chunk in tl.range(0, chunks):
        X = tl.load(X_ptr + (h * chunks + chunk) * 256 + tl.arange(0, 256))
        found = tl.where(tl.sum(X * X) / 16 <= 4, found, tl.minimum(found, chunk))
    tl.store(found_ptr + h, found)


first_ill_conditioned.verify(first_ill_kernel)

# %% [markdown]
# ## Sources
#
# - [Unlocking State-Tracking in Linear RNNs Through Negative Eigenvalues](https://arxiv.org/abs/2411.12537), by
#   Riccardo Grazzi and others, shows why a model wants a rate above 1: with only positive eigenvalues, it cannot find
#   the parity of a string of bits.
# - Nicholas Higham and Alex Pothen study a like case in *Stability of the Partitioned Inverse Method for Parallel
#   Solution of Sparse Triangular Systems* (SIAM J. Sci. Comput. 15, 1994). Solving by inverses can be unstable, but is
#   safe when the matrix is well-conditioned.
