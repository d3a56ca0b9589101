# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Carrying the delta rule's state
#
# **Needs:** [The delta rule, by chunks](03_delta_rule.py). Only the shipped code also needs
# [When a chunk magnifies its rounding errors](04_conditioning.py) and
# [the driver](../2_linear_attention/05_segments.py).
#
# The WY kernel prepared $X$, $W$ and the factors of every chunk. What is left is the bottom half of
# [the first kernel's](01_wy_representation.py#A-first-kernel) loop: three lines that must go through the chunks in
# order. This chapter writes that chain, and makes each of its links as short as we can.
#
# $$
# \begin{aligned}
# e &= X\, (v - f_k \odot (k\, S)), \\
# o &= f_q \odot (q\, S) + W e, \\
# S' &= \tau\, S + k^\top (z_k \odot e) .
# \end{aligned}
# $$

# %%
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP16, FP32
from fla_book.checks.recurrences.delta.wy import delta_by_matrices, delta_chunk
from fla_book.checks.recurrences.linear.forward import (
    DECAYS,
    LENGTHS,
    VARIANTS,
    assert_outputs_match,
    attention_inputs,
    speed_inputs,
    with_decays,
)
from fla_book.checks.recurrences.segments import BATCHES, whole_or_cut
from fla_book.ops.common.l2norm import l2norm_ref
from fla_book.ops.common.memory import load, slot_and_channels, store_if_wanted
from fla_book.ops.common.numerics import as_operand, matmul
from fla_book.ops.common.varlen import clear_tail, sequence_bounds
from fla_book.ops.recurrences.arguments import default_scale
from fla_book.ops.recurrences.delta.factors import F_K, FACTORS, Z_K, Table, load_tau, open_table
from fla_book.ops.recurrences.delta.gates import DeltaInputs
from fla_book.ops.recurrences.delta.reference import chunk_gated_delta_rule_ref
from fla_book.ops.recurrences.delta.steps import delta_fwd_steps, next_ill_conditioned, nth_chunk
from fla_book.ops.recurrences.delta.wy import (
    Delta,
    Prepared,
    allocate_wy,
    for_kernels,
    group_size,
    is_delta_tuned,
    prepare_chunks,
    prepared_from,
)
from fla_book.ops.recurrences.driver import Chain, Outputs, allocate_entering, plan_chunks, run_chunks
from fla_book.ops.recurrences.segments import Plan, segment_length
from fla_book.ops.recurrences.states import allocate_outputs, boundary, state_tile, turned
from fla_book.ops.recurrences.tiles import Tiles, chain_tiles, tile_side
from fla_book.ops.recurrences.windows import Span, open_window, read_tile, span_of, write_tile
from fla_book.runtime import cdiv, check_bounds, is_traced, jit, unless_empty

# %% [markdown]
# ## The problem
#
# A large batch gives each SM several programs, and while one waits another works. But models are often trained on one
# long sequence. With 32 heads of 128, and 64 columns of a state for each program, that is 64 programs for 132 SMs, and
# 32,768 tokens are 512 links for each. Nothing hides a wait then. The time is the number of links times the *latency*
# of one, so we take every wait out of a link that we can. There are two kinds.

# %% tags=["figure"]
lab.draw_boxes(
    "While the warps work on one chunk, the TMA fetches the tiles of later ones",
    {
        "The TMA loads": [lab.Boxes([f"chunk {c}" for c in range(5)], 0, width=3)],
        "The warps multiply": [lab.Boxes([""] * 2, width=3), lab.Boxes([f"chunk {c}" for c in range(3)], 1, width=3)],
    },
)

# %% [markdown]
# **Waiting for memory.** No address depends on the state, so tiles can be fetched early. With two stages, Triton asks
# for a chunk's tiles only near the end of the link before, and counts on another program to work while they come. Here
# there is none. So we take three stages, and leave the fetching to the [TMA](../2_linear_attention/11_windows.py).
#
# **Waiting for each other.** Each matmul needs the one before: $S$ gives $e$, which gives $S'$. As the formulas
# stand, that fresh result is always the *right* side of the next matmul, and so must pass through shared memory while
# the warps wait. Only a *left* side can stay in registers. So we transpose every line,
# [as for Mamba-2](../2_linear_attention/13_mamba2_chain.py#Derivation), and the fresh results move to the left:
#
# $$
# \begin{aligned}
# e^\top &= (v^\top - f_k^\top \odot (S^\top k^\top))\, X^\top, \\
# o^\top &= f_q^\top \odot (S^\top q^\top) + e^\top W^\top, \\
# S'^\top &= \tau\, S^\top + (z_k^\top \odot e^\top)\, k .
# \end{aligned}
# $$
#
# Every right side is now a tile that was loaded, so it is in shared memory already, where the tensor cores can read it
# either way round. In the code, `St` is $S^\top$, and so on.
#
# ## The kernel
#
# The kernel can also write $e$ and the chunks' states, for the backward pass. `keep_state` stores a state as we hold
# it, which is $V \times K$, at the addresses that [`state_tile`](../2_linear_attention/03_states.py) gives.


# %% tags=["ops"] module="recurrences.states"
@jit
def keep_state(
    ptr: tl.tensor, number: tl.tensor, St: tl.tensor, j: tl.tensor, K: tl.constexpr, V: tl.constexpr
) -> None:
    if ptr is not None:
        at, inside = state_tile(0, j, tl.arange(0, St.shape[1]), V, K)
        tl.store(ptr + number * K * V + at, St, inside)


# %% [markdown]
# One read needs extra care. When the driver looks for a segment's $\Phi$, the state starts as $[\,0 \;\; I\,]$. The
# kernel knows this phase by `COLUMNS > V`. Reading a rounded copy of that would leave a trace of about 1/500 under a
# key that should be wholly erased. If the real state is large under that key, $\Phi$ would bring some of it back. So in
# that phase, a second matmul reads what the rounding left out.


# %% tags=["ops"] module="recurrences.states"
@jit
def read_state(St: tl.tensor, k: tl.tensor, FINDS_MAP: tl.constexpr, DOT: tl.constexpr) -> tl.tensor:
    held = matmul(St, k.T, DOT)
    if FINDS_MAP and DOT.primitive_bitwidth == 16:
        held += matmul(St - as_operand(St, DOT), k.T, DOT)
    return held


# %% [markdown]
# A program opens a window on each tensor, once for its whole sequence. Each link then reads a tile from each, and the
# factors from the chunk's table, [two rows at a time](../2_linear_attention/13_mamba2_chain.py#The-factors). The
# backward pass will read just the same.


# %% tags=["ops"] module="recurrences.delta.forward"
class Sources(NamedTuple):
    q: Any
    k: Any
    v: Any
    X: Any
    W: Any


class Link(NamedTuple):
    q: Any
    k: Any
    v: Any
    X: Any
    W: Any
    f_k: Any  # these three are rows
    f_q: Any
    z_k: Any
    tau: Any


@jit
def open_sources(
    prepared: tl.tuple,
    span: Span,
    h: tl.tensor,
    H: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    TMA: tl.constexpr,
) -> Sources:
    C: tl.constexpr = span.t.shape[0]
    q = open_window(prepared.q, prepared.q_stride, span, h // GROUP, K, BK, TMA)
    k = open_window(prepared.k, prepared.k_stride, span, h // GROUP, K, BK, TMA)
    v = open_window(prepared.v, prepared.v_stride, span, h, V, BV, TMA)
    X, W = open_window(prepared.X, H * C, span, h, C, C, TMA), open_window(prepared.W, H * C, span, h, C, C, TMA)
    return Sources(q, k, v, X, W)


@jit
def load_two_rows(table: Table, ROW: tl.constexpr) -> Any:
    """This row and the next."""
    rows = ROW + tl.arange(0, 2)[None, :]
    return tl.split(tl.load(table.corner + rows * table.length + table.t[:, None], mask=table.live[:, None], other=0))


@jit
def read_link(
    sources: Sources,
    factors_ptr: tl.tensor,
    span: Span,
    row: tl.tensor,
    column: tl.tensor,
    h: tl.tensor,
    H: tl.constexpr,
) -> Link:
    """The chunk that begins at this row of the span, with the values from this column on."""
    q, k, v = read_tile(sources.q, row, 0), read_tile(sources.k, row, 0), read_tile(sources.v, row, column)
    X, W = read_tile(sources.X, row, 0), read_tile(sources.W, row, 0)
    chunk = Span(span.first + row, tl.minimum(span.length - row, span.t.shape[0]), span.t)
    table = open_table(factors_ptr, chunk, h, H, FACTORS)
    f_k, f_q = load_two_rows(table, F_K)
    z_k, _ = load_two_rows(table, Z_K)
    return Link(q, k, v, X, W, f_k[None, :], f_q[None, :], z_k[None, :], load_tau(table))


# %% [markdown]
# What is left of the kernel is the three lines, in the `for` loop. The driver's `outputs.u` receives $e$. If no $o$ is
# wanted, the compiler drops the loads and matmuls that lead to it. The scale is already in the factors.
#
# The `while` around that loop usually goes round once. It stops the fast loop before each
# [ill-conditioned chunk](04_conditioning.py), and takes that one by steps.


# %% tags=["ops"] module="recurrences.delta.forward"
@jit(do_not_specialize=["given", "T"])
def delta_rule_fwd_states_kernel(
    prepared: tl.tuple,
    initial_ptr: tl.tensor,
    outputs: tl.tuple,
    cu_seqlens: tl.tensor,
    scale: tl.float64,
    given: tl.int64,
    T: tl.int64,
    COLUMNS: tl.constexpr,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    C: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    STAGES: tl.constexpr,
    ACC: tl.constexpr,
    GROUP: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    DOT: tl.constexpr = prepared.v.dtype.element_ty
    head, j = slot_and_channels(COLUMNS, BV)
    n, h, column = head // H, head % H, tl.program_id(0) % tl.cdiv(COLUMNS, BV) * BV
    first, stop = sequence_bounds(cu_seqlens, n, T)
    span = span_of(first, stop, C)
    sources = open_sources(prepared, span, h, H, GROUP, K, V, BK, BV, TMA)
    if outputs.o is not None:
        o = open_window(outputs.o, H * V, span, h, V, BV, TMA)
    if outputs.u is not None:
        e = open_window(outputs.u, H * V, span, h, V, BV)
    state, inside = state_tile(head, tl.arange(0, BK), j, K, COLUMNS)
    St = load(initial_ptr, state, inside & (n < given), ACC).T
    done, chunks = tl.full([], 0, tl.int32), tl.cdiv(span.length, C)
    while done < chunks:
        ill = next_ill_conditioned(prepared.factors, span, done, h, H, REVERSE=False)
        for row in tl.range(done * C, ill * C, C, num_stages=STAGES):
            link = read_link(sources, prepared.factors, span, row, column, h, H)
            keep_state(outputs.states, boundary(first + row, n, h, H, C), St, j, K, V)

            held, read = read_state(St, link.k, COLUMNS > V, DOT), matmul(St, link.q.T, DOT)
            et = matmul(link.v.T - link.f_k * held, link.X.T, DOT)
            if outputs.o is not None:
                write_tile(o, row, column, (link.f_q * read + matmul(et, link.W.T, DOT)).T)
            if outputs.u is not None:
                write_tile(e, row, column, et.T)
            St = link.tau * St + matmul(link.z_k * et, link.k, DOT)
        if ill < chunks:
            chunk = nth_chunk(span, ill, REVERSE=False)
            keep_state(outputs.states, boundary(chunk.first, n, h, H, C), St, j, K, V)
            St = delta_fwd_steps(St, prepared, outputs, chunk, h, j, H, GROUP, K, V)
        done = ill + 1
    store_if_wanted(outputs.final, state, St.T, inside)


# %% [markdown]
# ## Launching
#
# The chain goes to [the driver](../2_linear_attention/05_segments.py). Every line of a chunk is affine in $S$, so a
# long sequence can be cut into segments with no more code. The tuned shapes use the TMA, with three stages where those
# fit in shared memory. The others take the tiles of linear attention.


# %% tags=["ops"] module="recurrences.delta.forward"
def delta_chain(prepared: Prepared) -> Chain:
    k, v = prepared.k, prepared.v
    BK, is_fast = tile_side(k.shape[3]), is_delta_tuned(k, v)
    has_room = BK <= 128 and v.dtype == torch.bfloat16
    tiles = Tiles(64, BK, 64, stages=3 if has_room else 2, warps=4) if is_fast else chain_tiles(k, v)
    return Chain(delta_rule_fwd_states_kernel, prepared, 1.0, tiles, {"GROUP": group_size(k, v), "TMA": is_fast})


# %% [markdown]
# With the TMA, a whole sequence's links are so short that segments pay only when the programs are very few. So we cut
# only if there are at most 36, where the driver would allow 51. And the stages leave room for only one program on an
# SM, where the driver counts on two, so we make the segments twice as long. That halves the steps of the join. On
# [several devices](../2_linear_attention/05_segments.py#Across-devices), each rank needs its slice's map in any case,
# so it cuts whenever two segments fit on its GPU.


# %% tags=["ops"] module="recurrences.delta.forward"
def plan_delta(
    chain: Chain, cu_seqlens: Tensor | None, segment: int | None, most_programs: int, group: str | None
) -> Plan:
    if segment is None and chain.constants["TMA"]:
        k, v = chain.inputs.k, chain.inputs.v
        whole = Plan(v, cu_seqlens, group=group)
        programs = whole.N * v.shape[2] * cdiv(v.shape[3], chain.tiles.BV)
        usual = segment_length(whole, k.shape[3], chain.tiles, chain.fewest_segments)
        segment = 0 if programs > most_programs else 2 * usual
    return plan_chunks(chain, cu_seqlens, segment, group)


def turned_copy(states: Tensor) -> Tensor:
    """An operator must not return a view, as `contiguous` would for a state of one row."""
    return turned(states, True).clone(memory_format=torch.contiguous_format)


def run_delta(
    inputs: DeltaInputs, initial: Tensor | None, cu_seqlens: Tensor | None, options: Delta
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The output and the final state; then X, W and the factors; then the states that entered a rank's slice."""
    check_bounds(cu_seqlens, total=inputs.v.shape[1])
    o, final = allocate_outputs(inputs.k, inputs.v, cu_seqlens, options.keep_final)
    X, W, factors = allocate_wy(inputs.k, inputs.v)
    entering = allocate_entering(inputs.k, inputs.v, initial, options.group)
    if not is_traced(o):
        inputs = for_kernels(inputs)
        prepared = prepared_from(inputs, X, W, factors)
        prepare_chunks(inputs, prepared, cu_seqlens, options)
        chain = delta_chain(prepared)
        plan = plan_delta(chain, cu_seqlens, options.segment, 36 if options.group is None else 64, options.group)
        into = Outputs(*unless_empty(o, final))
        run_chunks(chain, plan, initial=turned(initial, options.v_first), into=into, entering=entering)
        clear_tail(cu_seqlens, o)
    return o, turned_copy(final) if options.v_first else final, X, W, factors, entering


# %% [markdown]
# ## Checks
#
# The inputs are those of linear attention, with rates from 0 to 1.


# %% tags=["checks"] module="recurrences.delta.forward"
def delta_inputs(
    shape: tuple[int, ...], dtype: torch.dtype = FP32, lengths: list[int] | None = None, group: int = 1, **changes: Any
) -> dict[str, Any]:
    """The arguments of `chunk_gated_delta_rule`, for a shape of B, T, H, K, V."""
    inputs = attention_inputs(shape, dtype, lengths) | {"beta": lab.randn(*shape[:3], dtype=dtype).sigmoid()}
    length = 3 if changes.get("use_qk_l2norm_in_kernel") else 1
    return inputs | {name: length * inputs[name][:, :, ::group] for name in ("q", "k")} | changes


def delta_forward(q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, beta: Tensor, **options: Any) -> Any:
    """`chunk_gated_delta_rule`, so far without a backward pass."""
    normalise, keep_final = options.get("use_qk_l2norm_in_kernel", False), options.get("output_final_state", False)
    delta = Delta(default_scale(None, k.shape[3]), normalise, keep_final, segment=options.get("segment"))
    inputs = DeltaInputs(q, k, v, g, beta)
    o, final, *_ = run_delta(inputs, options.get("initial_state"), options.get("cu_seqlens"), delta)
    return o, *unless_empty(final)


@lab.check(
    lab.case(shape=(2, 70, 2, 20, 7)),
    lab.case(shape=(1, 150, 1, 64, 128), dtype=BF16),
    lab.case(shape=(1, 40, 1, 256, 20), dtype=FP16, g=None),
    lab.case(shape=(1, 98, 1, 8, 12), lengths=[0, 32, 1, 65, 0]),
    lab.case(shape=(1, 40, 6, 8, 12), group=3, use_qk_l2norm_in_kernel=True),
    lab.full_size(shape=(8, 4096, 16, 128, 128), dtype=BF16),
    lab.full_size(shape=(1, 20000, 2, 128, 128)),
)
def delta_forward_matches_reference(**options: Any) -> None:
    assert_outputs_match(delta_forward, chunk_gated_delta_rule_ref, delta_inputs(**options))


@lab.check(*(lab.case(decays=each) for each in DECAYS))
def delta_forward_takes_any_decay(decays: tuple[float, ...]) -> None:
    assert_outputs_match(delta_forward, chunk_gated_delta_rule_ref, with_decays(delta_inputs((1, 64, 1, 8, 5)), decays))


# %% [markdown]
# With identical keys and $\beta = 1$ we know the answer without a reference: each token reads back its own value, if
# its query is the key divided by the scale. This tests the 16-bit inverse where repeated squaring would fail. The
# second check repeats keys at other rates. Up to 1.5 that tests the dithering, and above it the steps. The third erases
# a large state, and looks just after a cut.


# %% tags=["checks"] module="recurrences.delta.forward"
@lab.check(lab.case(dtype=BF16), lab.case(dtype=FP32))
def one_key_holds_the_last_value(dtype: torch.dtype) -> None:
    v = lab.randn(1, 130, 1, 64, dtype=dtype)
    k = torch.full_like(v, 1 / 8)
    o, _ = delta_forward(8 * k, k, v, None, torch.ones_like(v[..., 0]))
    lab.assert_close(o, v, tolerance=4 * lab.TOLERANCES[dtype])


@lab.check(
    *(lab.case(beta=beta, tolerance=0.03) for beta in (0.9, 1.45)),
    *(lab.case(beta=beta, tolerance=0.004, keys=keys) for beta in (1.95, 2.0) for keys in (1, 2)),
    lab.case(beta=1.9, tolerance=0.0005, dtype=FP16),
)
def repeated_keys_stay_accurate(beta: float, tolerance: float, keys: int = 1, dtype: torch.dtype = BF16) -> None:
    inputs = delta_inputs((1, 256, 1, 64, 64), dtype, g=None, initial_state=None, output_final_state=False)
    k = inputs["k"][:, :keys].repeat(1, 256 // keys, 1, 1)
    inputs |= {"q": k, "k": k, "beta": torch.full_like(inputs["beta"], beta), "use_qk_l2norm_in_kernel": True}
    (o, _), (exact,) = delta_forward(**inputs), lab.evaluate_exactly(chunk_gated_delta_rule_ref, inputs, None).values()
    lab.assert_close(o.flatten(), exact.flatten(), dtype=dtype, tolerance=tolerance)


@lab.check()
def a_cut_brings_back_nothing_erased() -> None:
    inputs = delta_inputs((1, 272, 1, 16, 4), BF16, g=None)
    k = inputs["k"][:, :1].expand_as(inputs["k"])
    large = 1000 * k[0, 0, 0, :, None].float() * lab.randn(1, 1, 1, 4)
    inputs |= {"q": k, "k": k, "beta": torch.full_like(inputs["beta"], 0.1), "initial_state": large}
    o, _ = delta_forward(**inputs, segment=256)
    exact, _ = lab.evaluate_exactly(chunk_gated_delta_rule_ref, inputs, None).values()
    lab.assert_close(o[:, 256:].flatten(), exact[:, 256:].flatten(), dtype=BF16, tolerance=0.02)


# %%
lab.run(
    delta_forward_matches_reference,
    delta_forward_takes_any_decay,
    one_key_holds_the_last_value,
    repeated_keys_stay_accurate,
    a_cut_brings_back_nothing_erased,
)

# %% [markdown]
# The order of fading and asking is easy to get wrong. Here is one head of one sequence that asks first. The two orders
# agree when there is no decay, and differ only a little when it is slow.


# %%
def asks_before_fading(q, k, v, g, beta, initial_state, **others):
    S, outputs = initial_state[0, 0], []
    for q_t, k_t, v_t, g_t, beta_t in zip(*(each[0, :, 0] for each in (q, k, v, g, beta)), strict=True):
        S = g_t.exp() * S + k_t.outer(beta_t * (v_t - S.T @ k_t))
        outputs.append(S.T @ q_t / len(q_t) ** 0.5)
    return torch.stack(outputs).view_as(v), S[None, None]


inputs = delta_inputs((1, 40, 1, 8, 8))
assert_outputs_match(asks_before_fading, chunk_gated_delta_rule_ref, inputs | {"g": 0 * inputs["g"]})
with lab.rejected():
    assert_outputs_match(asks_before_fading, chunk_gated_delta_rule_ref, inputs)

# %% [markdown]
# ## Performance
#
# We time all the kernels together, with keys that already have length one.


# %% tags=["checks"] module="recurrences.delta.forward"
def delta_speed_inputs(T: int, packed: bool, gated: bool, **sizes: int) -> dict[str, Any]:
    inputs = speed_inputs(T, packed, gated, **sizes)
    return inputs | {"beta": torch.randn_like(inputs["v"][..., 0]).sigmoid()}


@lab.benchmark(
    "The gated delta rule, forward, 8 × T × 16 × 128",
    sizes=LENGTHS,
    target=lab.FasterThan(1.4, "fla"),
    variants=VARIANTS | {"every chunk ill-conditioned": {"is_ill": True}},
)
def gated_delta_speed(T: int = 4096, packed: bool = False, is_ill: bool = False) -> lab.Workload:
    inputs, peers = delta_speed_inputs(T, packed, True), lab.installed_peer("fla.ops", "chunk_gated_delta_rule")
    if is_ill:
        k = inputs["k"][:, :1].repeat(1, T, 1, 1)
        inputs |= {"k": k, "g": 0 * inputs["g"], "beta": torch.full_like(inputs["beta"], 1.9)}
    return lab.Workload(delta_forward, delta_by_matrices, inputs, 4 * inputs["v"].nbytes, peers=peers)


# %%
lab.show(gated_delta_speed)

# %% [markdown]
# We take under half of fla's time, with a third of its memory, since no chunk's state and no $e$ is written. That is
# about two and a half times the floor, where our eight passes predicted two. The rest is waiting: each link waits for
# its own matmuls, and the WY kernel for the inverse's chain of them. On the left, both libraries wait for the host.
#
# One long sequence with few heads is the case for segments. Only the chain is cut, since the WY kernel already takes
# all the chunks at once.


# %% tags=["checks"] module="recurrences.delta.forward"
@lab.benchmark("The gated delta rule, forward, B × 32,768 × 2 × 128", sizes=BATCHES[:6])
def delta_segments_speed(B: int = 4) -> lab.Workload:
    inputs, alternatives = delta_speed_inputs(32768, False, True, B=B, H=2), whole_or_cut(delta_forward)
    return lab.Workload(delta_forward, delta_by_matrices, inputs, 4 * inputs["v"].nbytes, alternatives=alternatives)


# %%
lab.show(delta_segments_speed)

# %% [markdown]
# The curve for whole sequences begins at the latency of 512 links, which is about 1.4 µs for each. With pointers in
# place of the TMA, and two stages, a link takes over twice as long. Segments save over half with one or two
# sequences, although their extra launches then wait for the host. From $B = 12$ the sequences are left whole.
# "Always cut" keeps to segments of 2,048 tokens, which from $B = 4$ are more than the GPU needs.
#
# ## Takeaways
#
# Here is the whole recipe for putting a recurrence into chunks.
#
# 1. Unroll every read of the state back to the chunk's start. Each path gets the factors of the steps that it crosses.
# 2. If a write depends on a read, the chunk's writes solve a triangular system.
# 3. Stack the tokens as rows, so that the sums become matmuls. Keep every exponent at or below zero.
# 4. Move all that does not involve the state out of the chain, into a kernel that takes every chunk at once.
# 5. Arrange the chain so that each result is the left side of the next matmul.
#
# ## Exercises
#
# **1.** A link makes five matmuls. With 64 columns of a state, keys of 128 and chunks of 64, how long must it take on
# an SM that does 2,048 multiply-adds in a cycle, at 1.75 GHz?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# The three matmuls with $q$ or $k$ take 64 × 64 × 128 multiply-adds each, and the two with $X$ or $W$ half as many.
# That is 1,024 cycles, or 0.59 µs, so 512 links cannot take less than 0.3 ms.
#
# </details>
#
# **2.** Write the chain for [the papers' form](01_wy_representation.py#The-WY-representation), with no decay and no
# output. A chunk's corrections are $U - w\, S$, and $S' = S + k^\top (U - w\, S)$. Transpose it, so that no result of a
# matmul is ever the right side of another. `k` and `w` are `[T, K]`, `U` is `[T, V]`, and both states are stored as
# `[V, K]`. Chunks have 16 tokens, and the last is short. Each program takes 16 of the $V$ features.


# %%
# The checker of exercise 2. Run it before the cell below.
@lab.exercise(hint="The transposed corrections have a row for each feature, and a column for each token.")
def papers_chain(kernel):
    k, v, beta, S = l2norm_ref(lab.randn(40, 32)), lab.randn(40, 64), lab.randn(40, 1).sigmoid(), lab.randn(32, 64)
    A = beta * torch.block_diag(*(rows @ rows.T for rows in k.split(16))).tril(-1)
    X, final = torch.linalg.inv(torch.eye(40).to(A) + A), lab.unwritten(64, 32)
    kernel[(4,)](k, X @ (beta * k), X @ (beta * v), S.T.contiguous(), final, 40, K=32, V=64)
    lab.assert_close(final, delta_chunk(S, k, k, v, 0 * beta, beta)[1].T, name="final")


# %% tags=["exercise"]
@jit
def my_chain_kernel(k_ptr, w_ptr, U_ptr, initial_ptr, final_ptr, T, K: tl.constexpr, V: tl.constexpr):
    i, j = tl.arange(0, K), 16 * tl.program_id(0) + tl.arange(0, 16)
    St = tl.load(initial_ptr + j[:, None] * K + i)
    # For each chunk: load k, w and these columns of U, with zeros past T. Then make the corrections, and write them.
    tl.store(final_ptr + j[:, None] * K + i, St)


papers_chain.attempt(my_chain_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# The corrections are $u^\top = U^\top - S^\top w^\top$, and $S'^\top = S^\top + u^\top k$. The state now waits for two
# matmuls, where ours waits for three. But $w$ and $U$ must be written and read, and with heads of 128 they are four
# times the size of $X$.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 2, in code
@jit
def papers_chain_kernel(k_ptr, w_ptr, U_ptr, initial_ptr, final_ptr, T, K: tl.constexpr, V: tl.constexpr):
    i, j = tl.arange(0, K), 16 * tl.program_id(0) + tl.arange(0, 16)
    St = tl.load(initial_ptr + j[:, None] * K + i)
    for start in tl.range(0, T, 16):
        t = start + tl.arange(0, 16)[:, None]
        k, w = tl.load(k_ptr + t * K + i, mask=t < T, other=0), tl.load(w_ptr + t * K + i, mask=t < T, other=0)
        ut = tl.load(U_ptr + t * V + j, mask=t < T, other=0).T - matmul(St, w.T, tl.float32)
        St += matmul(ut, k, tl.float32)
    tl.store(final_ptr + j[:, None] * K + i, St)


papers_chain.verify(papers_chain_kernel)

# %% [markdown]
# ## Sources
#
# - The chain of exercise 2 is that of Songlin Yang and others,
#   [Parallelizing Linear Transformers with the Delta Rule over Sequence Length](https://arxiv.org/abs/2406.06484).
#   The decay is from [Gated Delta Networks](https://arxiv.org/abs/2412.06464), by Songlin Yang, Jan Kautz and Ali
#   Hatamizadeh.
# - Qwen's [FlashQLA](https://github.com/QwenLM/FlashQLA), by Chengruidong Zhang and others, also fuses the rule into a
#   few kernels, overlaps their loads with their matmuls, and cuts up a long sequence to keep the SMs busy.
