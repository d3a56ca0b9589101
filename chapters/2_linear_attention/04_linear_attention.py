# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # The chunked kernel that ships
#
# **Needs:** [Linear attention, by chunks](02_chunked_form.py); [States for any input](03_states.py).
#
# Our first chunked kernel is right, but only on easy inputs, and its `float32` matmuls leave the tensor cores idle.
# This chapter turns it into one that takes any input, and runs near the floor. Every later rule uses the same pieces.

# %%
import functools
import math
from typing import Any, NamedTuple

import torch
import triton.language as tl
from IPython.display import Markdown
from torch import Tensor

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP16, FP32
from fla_book.checks.recurrences.linear.forward import by_chunks, linear_chunk
from fla_book.ops.common.l2norm import l2norm_ref
from fla_book.ops.common.memory import load, slot_and_channels, store_if_wanted
from fla_book.ops.common.varlen import count_sequences, sequence_bounds
from fla_book.ops.recurrences.arguments import default_scale
from fla_book.ops.recurrences.linear.reference import chunk_simple_gla_ref, linear_steps
from fla_book.ops.recurrences.states import allocate_outputs, state_tile, states_or_none
from fla_book.runtime import accumulator, accumulator_dtype, architecture, cdiv, jit, next_power_of_2, unless_empty

# %% [markdown]
# ## The kernel
#
# The three formulas of a chunk stay as they are:
#
# $$
# \begin{aligned}
# W &= E \odot q\, k^\top, \\
# o &= f \odot (q\, S) + W v, \\
# S' &= \tau\, S + k^\top (z \odot v) .
# \end{aligned}
# $$
#
# What changes is all around them. We take the first kernel's shortcomings in turn.
#
# | The first kernel | The one that ships |
# |---|---|
# | Multiplies in full `float32` | Uses the tensor cores, at the precision of its inputs |
# | Spells out each address, for equal lengths and easy heads | Describes a chunk's rows once, for any input |
# | Loses digits to a strong decay, and gives NaN for $-\infty$ | Takes any decay |
# | Gives a program a whole state | Shares out the columns |
# | Waits for each chunk's loads | Asks for them early, with tiles that suit the GPU |
#
# ### A matmul of tiles
#
# On the tensor cores, `tl.dot` takes 16-bit inputs and sums in `float32`. So we keep the state in `float32`, and round
# only a copy of it on the way into a matmul.
#
# The tensor cores take `float32` tiles only as tf32, which keeps 11 of the 24 significant bits. Someone who passes
# `float32` expects better. So we split each number into its leading 11 bits and the rest. A product then has four
# terms. The one with both small parts is too small to matter, and we add up the other three.
#
# To round to 11 bits, we read a number's bits as an integer, with `bitcast`. We add half of the last bit that we keep,
# and clear the 13 below it.


# %% tags=["ops"] module="common.numerics"
@jit
def round_to_tf32(x: tl.tensor) -> tl.tensor:
    return ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)


# %% [markdown]
# With `float16` inputs, 11 bits are enough. Their trouble is the range, which ends at 65,504. Inputs and outputs can
# fit in that while a state, or a dot product such as $q \cdot k$, does not. Rounding it for the next matmul would give
# infinity, and then NaN. But tf32 has the same 11 bits, with the range of `float32`. So for `float16` inputs, such an
# *operand* is rounded to tf32, and is kept in memory as `float32`. Its matmuls run at half the speed.
#
# `DOT` stands for the inputs' type. The first branch of `matmul` adds up the three terms for `float32`, since the third
# argument of `tl.dot` is added to its result. The second is for those wide operands, and the last for all the rest.


# %% tags=["ops"] module="common.numerics"
@jit
def as_operand(x: tl.tensor, DOT: tl.constexpr) -> tl.tensor:
    """`x`, rounded to the precision of `DOT` for a matmul."""
    if DOT == tl.float16 and x.dtype != tl.float16:
        wide = x.to(tl.float32)
        operand = tl.where(wide == wide, round_to_tf32(wide), wide)  # the bits of a NaN could wrap around to zero
    else:
        operand = x.to(DOT)
    return operand


def operand_dtype(v: Tensor) -> torch.dtype:
    """The dtype in which one kernel leaves an operand for another."""
    return torch.float32 if v.dtype == torch.float16 else v.dtype


@jit
def matmul(a: tl.tensor, b: tl.tensor, DOT: tl.constexpr) -> tl.tensor:
    """`a @ b`, with both rounded to the precision of `DOT`, and summed in float32 or better."""
    a, b = as_operand(a, DOT), as_operand(b, DOT)
    if DOT == tl.float32:
        a_high, b_high = round_to_tf32(a), round_to_tf32(b)
        result = tl.dot(a_high, b_high, tl.dot(a - a_high, b_high, tl.dot(a_high, b - b_high)))
    elif a.dtype != DOT or b.dtype != DOT:
        result = tl.dot(a.to(tl.float32), b.to(tl.float32))
    else:
        result = tl.dot(a, b, input_precision="ieee")  # or AMD's compiler would try tf32 on float64
    return result


# %% [markdown]
# ### A chunk's rows
#
# The first kernel wrote out the same offsets and mask four times, and a head of any size would add a mask on the
# features. So `chunk_rows` describes a chunk once, and four small functions use that to load or store a vector, or a
# number, for each token. As before, whatever is missing loads as zeros.
#
# The tokens of a head lie $H$ places apart. Those distances are the same in every chunk, so we hold them separately
# from the chunk's first place, and the compiler can work out that part of the addresses once.


# %% tags=["ops"] module="recurrences.chunks"
class Rows(NamedTuple):
    place: Any  # of the chunk's first token
    apart: Any  # how far each token's place is from that
    live: Any  # which tokens exist


@jit
def chunk_rows(start: tl.tensor, stop: tl.tensor, h: tl.tensor, H: tl.constexpr, C: tl.constexpr) -> Rows:
    t = tl.arange(0, C)
    return Rows(start * H + h, t.to(tl.int64) * H, t < tl.minimum(stop - start, C).to(tl.int32))


@jit
def load_rows(ptr: tl.tensor, rows: Rows, i: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    place, apart, live = rows
    return tl.load(ptr + place * WIDTH + (apart[:, None] * WIDTH + i), mask=live[:, None] & (i < WIDTH), other=0)


@jit
def store_rows(ptr: tl.tensor, rows: Rows, i: tl.tensor, WIDTH: tl.constexpr, tile: tl.tensor) -> None:
    place, apart, live = rows
    if ptr is not None:
        tl.store(ptr + place * WIDTH + (apart[:, None] * WIDTH + i), tile, mask=live[:, None] & (i < WIDTH))


@jit
def load_scalars(ptr: tl.tensor, rows: Rows, ACC: tl.constexpr) -> tl.tensor:
    return load(ptr + rows.place, rows.apart, rows.live, ACC)


@jit
def store_scalars(ptr: tl.tensor, rows: Rows, scalars: tl.tensor) -> None:
    store_if_wanted(ptr, rows.place + rows.apart, scalars, rows.live)


# %% [markdown]
# ### Factors for any decay
#
# No factor that we keep is above 1, so none can overflow. But the subtraction $G_t - G_s$ has two traps. One step with
# $g = -\infty$ makes every later $G$ infinite, and their differences NaN. And one merely strong step makes them so
# large that the small decays after it are rounded away:

# %%
G = torch.tensor([-700.0, -1e-5, -1e-5]).cumsum(0)
print(f"In float32, G[2] - G[0] is {(G[2] - G[0]).item()}, and not -2e-05")

# %% [markdown]
# To avoid the first trap, we raise $g$ to at least −800, whose factor is still exactly zero, even in `float64`. To
# avoid the second, we sum in `float64`. That is cheap for $C$ numbers but not for $C^2$ differences. So we split $G$
# into two `float32` parts, its rounded value `high` and the remainder `low`, and take the differences of each. A
# `g_ptr` of `None` means no decay.


# %% tags=["ops"] module="recurrences.decay"
@jit
def clamp_decay(g: tl.tensor) -> tl.tensor:
    return tl.where(g < -800, -800, g).to(g.dtype)  # not tl.maximum, which would hide a NaN


@jit
def chunk_factors(g_ptr: tl.tensor, rows: Rows, C: tl.constexpr, ACC: tl.constexpr) -> Any:
    t, s = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :]
    if g_ptr is None:
        f, E, z, tau = tl.full([C], 1, ACC), (t >= s).to(ACC), tl.full([C], 1, ACC), tl.full([], 1, ACC)
    else:
        g = clamp_decay(load_scalars(g_ptr, rows, tl.float64))
        G, whole = tl.cumsum(g, axis=0), tl.sum(g, axis=0)
        high = G.to(ACC)
        low = (G - high).to(ACC)
        between = (high[:, None] - high[None, :]) + (low[:, None] - low[None, :])
        f, E = tl.exp(high), tl.where(t >= s, tl.exp(between), 0)
        z, tau = tl.exp((whole - G).to(ACC)), tl.exp(whole.to(ACC))
    return f, E, z, tau


# %% [markdown]
# ### Through the chunks
#
# The kernel has many tensors, so it takes them in two named tuples. Inside a kernel, each field is a pointer. A field
# that is `None` is settled at compile time, so an output that nobody wants costs nothing. For now we want only `o` and
# `final`.


# %% tags=["ops"] module="recurrences.linear.forward"
class LinearInputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor | None


# %% tags=["ops"] module="recurrences.driver"
class Outputs(NamedTuple):
    o: Tensor | None = None
    final: Tensor | None = None
    states: Tensor | None = None  # the state at each boundary between chunks
    u: Tensor | None = None  # for later rules: what each token wrote, where that is not v
    X: Tensor | None = None  # for later rules: the inverse that each chunk needs


# %% [markdown]
# A backward pass will want the `states` too, so we number the boundaries between chunks. If sequence $n$ begins at
# token `first`, its chunks' [slots](../1_triton/03_finding_chunks.py) begin at `first // C + n`. But each sequence has
# one more boundary than it has chunks, so its boundaries begin at `first // C + 2 * n`. The one before the chunk at
# token `start` is thus `start // C + 2 * n`, and it has a state for each head.


# %% tags=["ops"] module="recurrences.states"
@jit
def boundary(start: tl.tensor, n: tl.tensor, h: tl.tensor, H: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """The number of the state before a chunk. The one after it is H further on."""
    return (start // C + 2 * n) * H + h


# %% [markdown]
# As before, the columns of a state never meet. So a program takes `BV` columns, keeps them in registers, and goes
# through its sequence's chunks. Each waits for the one before, so we call them the *links* of a *chain*. With heads of
# 128 and `BV = 64`, two programs read the same $q$ and $k$ and make the same $W$. They run at about the same time, so
# the second read comes from the L2 cache on the chip, and not from HBM.
#
# The last three lines of the loop are our three formulas. The scale goes into $f$ and $E$, the two factors that lead to
# an output. We choose `STAGES` below. `COLUMNS` is for [the next chapter](05_segments.py), and `REVERSE` for
# [the backward pass](07_linear_attention_backward.py), so for now read them as `V` and false.


# %% tags=["ops"] module="recurrences.linear.forward"
@jit(do_not_specialize=["given", "T"])
def linear_attn_chunk_kernel(
    inputs: tl.tuple,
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
    REVERSE: tl.constexpr,
) -> None:
    DOT: tl.constexpr = inputs.v.dtype.element_ty
    head, j = slot_and_channels(COLUMNS, BV)
    n, h, i = head // H, head % H, tl.arange(0, BK)
    first, stop = sequence_bounds(cu_seqlens, n, T)
    state, inside = state_tile(head, i, j, K, COLUMNS)
    S = load(initial_ptr, state, inside & (n < given), ACC)
    chunks = tl.cdiv(stop - first, C)
    for c in tl.range(0, chunks, num_stages=STAGES):
        start = first + C * (chunks - 1 - c if REVERSE else c)
        rows = chunk_rows(start, stop, h, H, C)
        q, k = load_rows(inputs.q, rows, i, K), load_rows(inputs.k, rows, i, K)
        v = load_rows(inputs.v, rows, j, V)
        f, E, z, tau = chunk_factors(inputs.g, rows, C, ACC)
        f, E = scale.to(ACC) * f, scale.to(ACC) * E
        if REVERSE:
            f, E, z = z, E.T, f
        if outputs.states is not None:
            kept_ptr = outputs.states + (boundary(start, n, h, H, C) + REVERSE * H) * K * V
            tl.store(kept_ptr + state_tile(0, i, j, K, V)[0], S, mask=inside)

        W = E * matmul(q, k.T, DOT)
        store_rows(outputs.o, rows, j, V, f[:, None] * matmul(q, S, DOT) + matmul(W, v, DOT))
        S = tau * S + matmul(k.T, z[:, None] * v, DOT)
    store_if_wanted(outputs.final, state, S, inside)


# %% [markdown]
# ### Choosing the tiles
#
# The tensor cores read their inputs from shared memory. With two stages of
# [software pipelining](../1_triton/04_local_cumsum.py), the next chunk's tiles are asked for before this chunk is
# finished, and they need room there too. An H100 has 227 KB of shared memory, but some GPUs have only 64.
#
# So there are two families of tiles. On the H100, whose design is called *Hopper* or `sm90`, the fastest instruction
# for matmuls is `wgmma`. It takes 64 rows and four warps. So there, in 16 bits, the usual head sizes get chunks of 64
# and four warps. Everything else gets shorter chunks and two warps, and fits anywhere. That also keeps it clear of a
# [fault in the compiler](../3_delta_rules/07_delta_gradients.py#When-the-compiler-is-wrong), which we will meet later.
#
# `is_tuned` picks the family, and asks for the GPU's design, since shared memory does not settle it. A B200 has as much
# as an H100. But it keeps the sums of large matmuls in a separate *tensor memory*, which the same tiles can overfill.


# %% tags=["ops"] module="recurrences.tiles"
class Tiles(NamedTuple):
    C: int
    BK: int
    BV: int
    stages: int
    warps: int

    def constants(self, k: Tensor, v: Tensor) -> dict[str, Any]:
        _, _, H, V = v.shape
        sizes = {"H": H, "K": k.shape[3], "V": V, "C": self.C, "BK": self.BK, "BV": self.BV}
        return sizes | {"STAGES": self.stages, "ACC": accumulator(v.dtype), "num_warps": self.warps}


def tile_side(size: int, at_most: int = 256) -> int:
    return min(max(next_power_of_2(size), 16), at_most)


def is_tuned(k: Tensor, v: Tensor) -> bool:
    usual_sizes = (64, 128) if v.dtype == torch.float16 else (64, 128, 256)  # its operands take twice the room
    usual_heads = k.shape[3] in usual_sizes and v.shape[3] in usual_sizes
    return usual_heads and v.itemsize == 2 and architecture(v) == "sm90"


def chunk_length(k: Tensor, v: Tensor) -> int:
    return 64 if is_tuned(k, v) else 32 if max(k.shape[3], v.shape[3]) * v.itemsize <= 256 else 16


def chain_tiles(k: Tensor, v: Tensor, stages: int = 2) -> Tiles:
    """For a kernel whose programs each hold all the rows, and some columns, of a state."""
    BK, C = tile_side(k.shape[3]), chunk_length(k, v)
    if is_tuned(k, v):
        return Tiles(C, BK, 64, stages=stages if BK < 256 else 1, warps=4)
    return Tiles(C, BK, tile_side(v.shape[3], C), stages=2 if BK * v.itemsize <= 512 else 1, warps=2)


# %% [markdown]
# With no decay, a link of the chain is over before the next chunk can arrive, so the pipeline gets a third stage.


# %% tags=["ops"] module="recurrences.linear.forward"
def linear_tiles(inputs: LinearInputs) -> Tiles:
    return chain_tiles(inputs.k, inputs.v, stages=3 if inputs.g is None else 2)


# %% [markdown]
# The grid has a program for each sequence, head and block of columns. A result that is not wanted was allocated with no
# elements, and `unless_empty` turns that into `None`.


# %% tags=["checks"] module="recurrences.linear.forward"
def linear_forward(q: Tensor, k: Tensor, v: Tensor, g: Tensor | None = None, **options: Any) -> Any:
    """`chunk_simple_gla`, so far with no backward pass, no choice of scale, and no clearing of a tail."""
    inputs, cu_seqlens = LinearInputs(q, k, v, g), options.get("cu_seqlens")
    tiles = options.get("tiles") or linear_tiles(inputs)
    o, final = allocate_outputs(k, v, cu_seqlens, options.get("output_final_state", False))
    outputs = Outputs(*unless_empty(o, final))
    initial, given = states_or_none(options.get("initial_state"), v)
    _, T, H, V = v.shape
    scale = default_scale(None, k.shape[3])
    linear_attn_chunk_kernel[(count_sequences(v, cu_seqlens) * H * cdiv(V, tiles.BV),)](
        inputs, initial, outputs, cu_seqlens, scale, given, T, COLUMNS=V, REVERSE=False, **tiles.constants(k, v)
    )
    return o, outputs.final


# %% [markdown]
# ## Checks
#
# We want decays slow enough that a token still matters several chunks later, an initial state, and lengths that end in
# the middle of a chunk. In 16 bits the kernel rounds $W$ and $S$ as well as its result, so we allow two roundings.


# %% tags=["checks"] module="recurrences.linear.forward"
def attention_inputs(
    shape: tuple[int, ...], dtype: torch.dtype = FP32, lengths: list[int] | None = None
) -> dict[str, Any]:
    """The arguments of `chunk_simple_gla`, for a shape of B, T, H, K, V."""
    (B, T, H, K, V), wide = shape, accumulator_dtype(dtype)
    q, k = l2norm_ref(lab.randn(2, B, T, H, K, dtype=dtype))
    v, cu_seqlens = lab.sequences((B, T, H, V), dtype, lengths)
    g = -lab.randn(B, T, H, dtype=wide).sigmoid() / torch.logspace(1.5, 3, H, device=lab.DEVICE)
    S = lab.randn(count_sequences(v, cu_seqlens), H, K, V, dtype=wide)
    return {"q": q, "k": k, "v": v, "g": g, "initial_state": S, "output_final_state": True, "cu_seqlens": cu_seqlens}


def assert_outputs_match(function: Any, reference: Any, inputs: dict[str, Any], rounds_operands: bool = True) -> None:
    (o, S), dtype = function(**inputs), inputs["v"].dtype
    exact_o, exact_S = lab.evaluate_exactly(reference, inputs, None).values()
    tolerance = 2 * lab.TOLERANCES[dtype] if rounds_operands and dtype.itemsize == 2 else None
    lab.assert_close(o, exact_o, dtype=dtype, tolerance=tolerance, name="o")
    lab.assert_close(S, exact_S, dtype=FP32, tolerance=tolerance, name="the final state")


@lab.check(
    lab.case(shape=(2, 70, 2, 20, 7)),
    lab.case(shape=(1, 40, 1, 8, 5), lengths=[33, 7], initial_state=None),
    lab.case(shape=(1, 150, 1, 64, 128), dtype=BF16),
    lab.case(shape=(1, 40, 1, 256, 20), dtype=FP16, g=None),
    lab.case(shape=(1, 98, 2, 8, 12), lengths=[0, 32, 1, 65, 0]),
    lab.full_size(shape=(8, 4096, 16, 128, 128), dtype=BF16),
    lab.full_size(shape=(1, 20000, 2, 128, 128)),
)
def linear_forward_matches_reference(
    shape: tuple[int, ...], dtype: torch.dtype = FP32, lengths: list[int] | None = None, **changes: Any
) -> None:
    assert_outputs_match(linear_forward, chunk_simple_gla_ref, attention_inputs(shape, dtype, lengths) | changes)


# %% [markdown]
# Strong decays get their own cases. The last has mostly slow decays, with a few very strong ones among them.

# %% tags=["checks"] module="recurrences.linear.forward"
DECAYS = [(-5,), (-27,), (-math.inf,), (0, -0.01, -5, -27, -math.inf), (*[-0.003] * 12, -700)]


def with_decays(inputs: dict[str, Any], decays: tuple[float, ...], name: str = "g") -> dict[str, Any]:
    return inputs | {name: inputs[name].new_tensor(decays)[lab.labels(len(decays), *inputs[name].shape)]}


@lab.check(*(lab.case(decays=each) for each in DECAYS))
def linear_forward_takes_any_decay(decays: tuple[float, ...]) -> None:
    assert_outputs_match(linear_forward, chunk_simple_gla_ref, with_decays(attention_inputs((1, 64, 2, 8, 5)), decays))


# %%
lab.run(linear_forward_matches_reference, linear_forward_takes_any_decay)

# %% [markdown]
# Cutting a number down to tf32 instead of rounding it would pass those checks too, so we test the rounding by itself.


# %% tags=["checks"] module="recurrences.linear.forward"
@jit
def tf32_kernel(x_ptr: tl.tensor) -> None:
    tl.store(x_ptr + tl.arange(0, 64), as_operand(tl.load(x_ptr + tl.arange(0, 64)), tl.float16))


@lab.check()
def tf32_is_the_nearest() -> None:
    x = 1 + torch.rand(64, device=lab.DEVICE)
    nearest = x.half().float()  # float16 has 11 significant bits too
    tf32_kernel[(1,)](x)
    lab.assert_close(x, nearest, tolerance=0)


# %%
lab.run(tf32_is_the_nearest)

# %% [markdown]
# ## Performance
#
# We time the forward with no decay, as the length grows. Softmax attention computes something else, but it is what
# these layers replace, so PyTorch's is there as a yardstick. The alternatives are our kernel with shorter chunks, or
# with a stage fewer. At these sizes, errors are measured against `by_chunks` in `float64`.

# %% tags=["checks"] module="recurrences.linear.forward"
LENGTHS = [256, 1024, 4096, 16384]
VARIANTS: Any = {
    "packed sequences": {"packed": True},
    "an odd length": {"T": 4099},
    "ten times the length": {"T": 40960},
}


def speed_inputs(T: int, packed: bool, gated: bool, B: int = 8, H: int = 16) -> dict[str, Any]:
    v, cu_seqlens = lab.batch((B, T, H, 128), BF16, packed)
    q, k = (l2norm_ref(torch.randn_like(v)) for _ in range(2))
    g = {"g": torch.nn.functional.logsigmoid(lab.randn(*v.shape[:3])) / 16} if gated else {}
    return {"q": q, "k": k, "v": v} | g | ({"cu_seqlens": cu_seqlens} if packed else {})


def softmax_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


def linear_workload(function: Any, inputs: dict[str, Any], passes: int, **others: Any) -> lab.Workload:
    peers = lab.installed_peer("fla.ops.simple_gla", "chunk_simple_gla") | {"softmax": softmax_attention}
    reference, least_bytes = functools.partial(by_chunks, linear_chunk), passes * inputs["v"].nbytes
    return lab.Workload(function, reference, inputs, least_bytes, peers=peers, yardsticks=["softmax"], **others)


@lab.benchmark(
    "Linear attention, forward, 8 × T × 16 × 128", sizes=LENGTHS, variants=VARIANTS | {"a decay": {"gated": True}}
)
def linear_speed(T: int = 4096, packed: bool = False, gated: bool = False) -> lab.Workload:
    others = {f"C = {C}": functools.partial(linear_forward, tiles=Tiles(C, 128, 64, 3, 4)) for C in (16, 32)}
    others["two stages"] = functools.partial(linear_forward, tiles=Tiles(64, 128, 64, 2, 4))
    return linear_workload(linear_forward, speed_inputs(T, packed, gated), 4, alternatives=others)


# %%
lab.show(linear_speed)

# %% [markdown]
# Our curve levels off near the floor, so the time grows in proportion to the length. Softmax attention keeps up for a
# few hundred tokens, and then falls away, since its work for each token grows too. fla writes every chunk's state to
# memory and reads it back, which we avoid by making the outputs as we go.
#
# Shorter chunks do less arithmetic and are slower all the same, because each link in the chain has waits of its own. A
# decay costs time for the same reason: its sums and exponentials are a part of each link. The third stage gains little
# here, where the GPU is full. It pays with packed sequences, where the longest chain ends alone, and nothing else
# could fill its waits.
#
# To see those waits, ask [the profiler](../1_triton/08_debugging.py#Reading-a-profile) about chunks of 64 and 16.


# %% tags=["checks"] module="recurrences.linear.forward"
def launch_two_chunk_lengths() -> None:
    inputs = speed_inputs(4096, packed=False, gated=False)
    for C in (64, 16):
        linear_forward(**inputs, tiles=Tiles(C, 128, 64, 3, 4))


@lab.experiment("Nsight Compute's profile of linear attention's forward, with chunks of 64 and of 16")
def linear_profile() -> dict[str, Any]:
    long, short = lab.profile(launch_two_chunk_lengths, "linear_attn_chunk_kernel")
    return {"C = 64": long, "C = 16": short}


# %%
metrics = ["Duration", "DRAM Throughput", "SM: Pipe Tensor Cycles Active", "Instructions Executed"]
metrics += ["Dynamic Shared Memory Per Block", "Achieved Occupancy", "Stall Barrier", "Stall Short Scoreboard"]
Markdown(lab.compare_profiles(lab.findings(linear_profile), metrics))

# %% [markdown]
# The faster kernel has the *lower* occupancy. Its stages take so much shared memory that an SM holds one program, of
# four warps. It needs no more, because the stages keep loads on their way. What its warps wait for most is each other.
# With chunks of 16, an SM holds two programs, but they execute twice the instructions, and wait mostly for shared
# memory. Neither kernel comes near the limit of the tensor cores, which the third line measures.
#
# ## Takeaways
#
# - Keep the state in `float32`, and round only what enters a matmul.
# - Describe a chunk's rows once. If all that is missing loads as zeros, no length or head needs a case of its own.
# - A difference of running sums loses the small decays after a strong one. Sum them more precisely than you use them.
# - A chain is as slow as its links, so make them few, and ask for their loads early.
#
# ## Exercises
#
# **1.** With $K = V$, up to what length does the parallel form take fewer flops than chunks of 64, if there is no state
# to take or to return?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# It takes $4 T K$ flops a token, and chunks take $4 K^2 + 4 \cdot 64\, K$. They meet at $T = K + 64$, which for heads
# of 128 is only 192 tokens.
#
# </details>
#
# **2.** fla's way has two kernels. The first stores the state before each chunk. The second makes the outputs, with a
# program for each chunk, since those no longer wait for each other. Write the second, from this chapter's helpers.
#
# There is one sequence, and no scale. The grid is `(cdiv(T, C), H)`, and `states` is `[cdiv(T, C), H, K, V]`, in
# `float32`. The tokens are `bfloat16`, and some decays are $-\infty$. `BK` and `BV` cover $K$ and $V$, which are not
# powers of two. How many passes would the states add, if they were `bfloat16` too, with heads of 128 and chunks of 64?


# %%
# The checker of exercise 2. Run it before the cell below.
@lab.exercise(hint="There is no loop, and z and tau are not needed. `state_tile` takes the state's number.")
def outputs_from_states(kernel):
    T, H, K, V, C = 41, 2, 20, 40, 16
    q, k, v = (lab.randn(1, T, H, width, dtype=BF16) for width in (K, K, V))
    g, o = -lab.randn(1, T, H).sigmoid() / 8, lab.unwritten(1, T, H, V, dtype=BF16)
    g[0, 5::20, 0] = -math.inf
    states, expected = [lab.randn(1, H, K, V)], []
    for chunk in zip(*(each.float().split(C, dim=1) for each in (v, q, k, g)), strict=True):
        outputs, S = linear_steps(*chunk, states[-1])
        expected.append(outputs)
        states.append(S)
    kernel[(cdiv(T, C), H)](q, k, v, g, torch.cat(states[:-1]), o, T, H, K, V, C, BK=32, BV=64)
    lab.assert_close(o, torch.cat(expected, dim=1), dtype=BF16, tolerance=2 * lab.TOLERANCES[BF16], name="o")


# %% tags=["exercise"]
@jit
def my_outputs_kernel(
    q_ptr, k_ptr, v_ptr, g_ptr, states_ptr, o_ptr, T, H, K, V, C: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr
):
    # 1. Describe this chunk's rows, and load q, k and v.
    # 2. Load the state before the chunk, and make the factors.
    # 3. Store o, with the matmuls in tl.bfloat16.
    pass


outputs_from_states.attempt(my_outputs_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# A state has 128 × 128 numbers, and a chunk of $v$ has 64 × 128. So writing the states is worth two passes, and reading
# them two more. The second kernel also reads $k$ and $v$ again, which makes ten passes against our four. In return it
# has programs enough for any GPU, even with one sequence. The [next chapter](05_segments.py) gets those another way.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 2, in code
@jit
def outputs_kernel(
    q_ptr, k_ptr, v_ptr, g_ptr, states_ptr, o_ptr, T, H, K, V, C: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr
):
    c, h, i, j = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BK), tl.arange(0, BV)
    rows = chunk_rows(c * C, T, h, H, C)
    q, k, v = load_rows(q_ptr, rows, i, K), load_rows(k_ptr, rows, i, K), load_rows(v_ptr, rows, j, V)
    state, inside = state_tile(c * H + h, i, j, K, V)
    S = load(states_ptr, state, inside, tl.float32)
    f, E, _, _ = chunk_factors(g_ptr, rows, C, tl.float32)
    W = E * matmul(q, k.T, tl.bfloat16)
    store_rows(o_ptr, rows, j, V, f[:, None] * matmul(q, S, tl.bfloat16) + matmul(W, v, tl.bfloat16))


outputs_from_states.verify(outputs_kernel)

# %% [markdown]
# ## Sources
#
# - Songlin Yang and others weigh keeping the state on the chip against writing it out, as in exercise 2, in
#   [Gated Linear Attention Transformers](https://arxiv.org/abs/2312.06635). The operator's name and arguments are those
#   of their library, [fla](https://github.com/fla-org/flash-linear-attention).
# - [lightning-attention](https://github.com/OpenNLPLab/lightning-attention) is the code of *Lightning Attention-2*, by
#   Zhen Qin and others: another kernel for this rule, with a constant decay for each head.
# - Mamba-2's [minimal implementation](https://github.com/state-spaces/mamba/blob/main/mamba_ssm/modules/ssd_minimal.py)
#   avoids the subtraction $G_t - G_s$ in another way, by summing afresh for each column of $E$.
