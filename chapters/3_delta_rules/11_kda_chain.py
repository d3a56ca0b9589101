# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # KDA's chain
#
# **Needs:** [KDA: the delta rule with a decay for each feature](10_kda.py).
#
# The last chapter left five tiles and a row for each chunk. This one carries the state through them, forward and in
# reverse. It is [Gated DeltaNet's chain](05_delta_chain.py) with less to do, since every factor but $\tau$ is already
# in a tile.

# %%
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP16
from fla_book.checks.recurrences.delta.kda.wy import kda_chunk, kda_inputs, kda_matrices
from fla_book.checks.recurrences.linear.forward import DECAYS, assert_outputs_match, with_decays
from fla_book.ops.common.memory import load, slot_and_channels, store_if_wanted
from fla_book.ops.common.numerics import matmul
from fla_book.ops.common.varlen import clear_tail, sequence_bounds
from fla_book.ops.recurrences.delta.forward import plan_delta
from fla_book.ops.recurrences.delta.gates import DeltaInputs
from fla_book.ops.recurrences.delta.kda.reference import chunk_kda_ref
from fla_book.ops.recurrences.delta.kda.wy import (
    Kda,
    KdaTensors,
    allocate_kda_wy,
    decay_gate,
    gate_constants,
    kda_tensors,
    rate_gate,
    run_kda_wy,
)
from fla_book.ops.recurrences.delta.steps import next_ill_conditioned, nth_chunk
from fla_book.ops.recurrences.delta.wy import group_size
from fla_book.ops.recurrences.driver import Chain, Outputs, allocate_entering, run_chunks
from fla_book.ops.recurrences.halves import halves_are_tuned, halves_chain_tiles
from fla_book.ops.recurrences.segments import Plan
from fla_book.ops.recurrences.states import allocate_outputs, boundary, keep_state, read_state, state_tile
from fla_book.ops.recurrences.windows import Span, open_window, read_tile, span_of, write_tile
from fla_book.runtime import check_bounds, is_traced, jit, unless_empty

# %% [markdown]
# ## Both directions
#
# Going back through $S' = \tau \odot S + \mathit{zk}^\top e$ and $o = \mathit{fq}\, S + W e$ gives the gradient of the
# errors. Going on through $e = X\, (v - \mathit{fk}\, S)$ gives the rest:
#
# $$
# dv = X^\top (\mathit{zk}\; dS' + W^\top do), \qquad dS = \tau \odot dS' + \mathit{fq}^\top do - \mathit{fk}^\top dv .
# $$

# %%
example = kda_inputs((1, 11, 1, 6, 4), torch.float64)
(q, k, v, g), beta = (example[name][0, :, 0] for name in "qkvg"), example["beta"][0]
S, dnext, do = example["initial_state"][0, 0], lab.randn(6, 4, dtype=torch.float64), torch.randn_like(v)
fq, fk, zk, X, W = kda_matrices(q, k, g, beta).values()
dv = X.T @ (zk @ dnext + W.T @ do)
exact = torch.func.vjp(kda_chunk, S, q, k, v, g, beta)[1]((do, dnext))
lab.assert_close(dv, exact[3])
lab.assert_close(g.sum(0).exp()[:, None] * dnext + fq.T @ do - fk.T @ dv, exact[0])

# %% [markdown]
# ## The cost
#
# Each direction has five matmuls in a link, and reads the same six tiles. With keys of 128 and 64 columns of values,
# those are 72 KiB. Three stages of them just fit in an H100's 227 KiB of shared memory. The reverse chain reads them
# all and also keeps its states, which need room on their way out. So it gets two. The forward chain keeps states only
# in the backward pass, where it has no output, and so skips $\mathit{fq}$ and $W$.
#
# ## The kernel
#
# ### A token at a time
#
# Rates near 2 [magnify rounding errors](04_conditioning.py) here too, so the chain needs the same slow and exact way
# through an ill-conditioned chunk. These steps use nothing that has been rounded. They start from the inputs, and find
# the norms and the gates again. So they are a whole recurrent form, and [decoding](13_kda_operators.py) will use them.
# In reverse, a token adds $q\, do^\top$ to $dS$, finds $dv = \beta\, dS^\top k$, subtracts $k\, dv^\top$, and fades.


# %% tags=["ops"] module="recurrences.delta.kda.chain"
@jit
def kda_by_tokens(
    St: tl.tensor,
    tensors: tl.tuple,
    outputs: tl.tuple,
    span: Span,
    h: tl.tensor,
    j: tl.tensor,
    scale: tl.tensor,
    EPS: tl.constexpr,
    TOP: tl.constexpr,
    LOWER: tl.constexpr,
    GROUP: tl.constexpr,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    REVERSE: tl.constexpr = False,
    STAGES: tl.constexpr = 1,
) -> tl.tensor:
    """The columns j of a state, transposed, after the span's tokens. In reverse, v holds do and the state is dS."""
    ACC: tl.constexpr = St.dtype
    i = tl.arange(0, St.shape[1])
    for count in tl.range(0, span.length, num_stages=STAGES, disable_licm=True):
        token = span.first + (span.length - 1 - count if REVERSE else count)
        row = token * H + h
        q = load(tensors.q, token * tensors.q_stride + h // GROUP * K + i, i < K, ACC)
        k = load(tensors.k, token * tensors.k_stride + h // GROUP * K + i, i < K, ACC)
        v = load(tensors.v, token * tensors.v_stride + h * V + j, j < V, ACC)
        x = load(tensors.g, row * K + i, i < K, ACC)
        decay = tl.exp(decay_gate(tensors, x, tl.where(i < K, h * K + i, -1), h, i < K, LOWER).value)[None, :]
        beta = rate_gate(tensors.beta, row, h < H, TOP, ACC).value
        if EPS is not None:
            q, k = q / tl.sqrt(tl.sum(q * q) + EPS), k / tl.sqrt(tl.sum(k * k) + EPS)

        if REVERSE:
            St += (scale.to(ACC) * v)[:, None] * q[None, :]
            dv = beta * tl.sum(St * k[None, :], axis=1)
            St = decay * (St - dv[:, None] * k[None, :])
            store_if_wanted(outputs.o, row * V + j, dv, j < V)
        else:
            St *= decay
            e = v - tl.sum(St * k[None, :], axis=1)
            St += (beta * e)[:, None] * k[None, :]
            store_if_wanted(outputs.o, row * V + j, scale.to(ACC) * tl.sum(St * q[None, :], axis=1), j < V)
            store_if_wanted(outputs.u, row * V + j, e, j < V)
    return St


# %% [markdown]
# ### The links
#
# We open [a window](../2_linear_attention/11_windows.py) on each tensor once, and the loop only names rows. The state
# is transposed, so each formula appears transposed too. In reverse, the window `v` looks onto $do$.


# %% tags=["ops"] module="recurrences.delta.kda.chain"
class KdaTiles(NamedTuple):
    """Windows on these tensors, or one chunk's tiles."""

    fq: Any
    fk: Any
    zk: Any
    X: Any
    W: Any
    v: Any


@jit
def open_kda(
    tensors: tl.tuple,
    span: Span,
    h: tl.tensor,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    TMA: tl.constexpr,
) -> KdaTiles:
    C: tl.constexpr = span.t.shape[0]
    return KdaTiles(
        open_window(tensors.fq, H * K, span, h, K, BK, TMA),
        open_window(tensors.fk, H * K, span, h, K, BK, TMA),
        open_window(tensors.zk, H * K, span, h, K, BK, TMA),
        open_window(tensors.X, H * C, span, h, C, C, TMA),
        open_window(tensors.W, H * C, span, h, C, C, TMA),
        open_window(tensors.v, tensors.v_stride, span, h, V, BV, TMA),
    )


@jit
def read_kda(windows: KdaTiles, row: tl.tensor, column: tl.tensor) -> KdaTiles:
    fq, fk, zk = read_tile(windows.fq, row, 0), read_tile(windows.fk, row, 0), read_tile(windows.zk, row, 0)
    X, W = read_tile(windows.X, row, 0), read_tile(windows.W, row, 0)
    return KdaTiles(fq, fk, zk, X, W, read_tile(windows.v, row, column))


@jit(do_not_specialize=["given", "T"])
def kda_states_kernel(
    tensors: tl.tuple,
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
    EPS: tl.constexpr,
    TOP: tl.constexpr,
    LOWER: tl.constexpr,
    GROUP: tl.constexpr,
    TMA: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    DOT: tl.constexpr = tensors.v.dtype.element_ty
    head, j = slot_and_channels(COLUMNS, BV)
    n, h, column = head // H, head % H, tl.program_id(0) % tl.cdiv(COLUMNS, BV) * BV
    first, stop = sequence_bounds(cu_seqlens, n, T)
    span, i = span_of(first, stop, C), tl.arange(0, BK)
    windows = open_kda(tensors, span, h, H, K, V, BK, BV, TMA)
    if outputs.o is not None:
        o = open_window(outputs.o, H * V, span, h, V, BV, TMA)
    if outputs.u is not None:
        e = open_window(outputs.u, H * V, span, h, V, BV)
    state, inside = state_tile(head, i, j, K, COLUMNS)
    St = load(initial_ptr, state, inside & (n < given), ACC).T
    done, chunks = tl.full([], 0, tl.int32), tl.cdiv(span.length, C)
    while done < chunks:
        ill = next_ill_conditioned(tensors.factors, span, done, h, H, REVERSE)
        for count in tl.range(done, ill, num_stages=STAGES):
            row = C * (chunks - 1 - count if REVERSE else count)
            link, number = read_kda(windows, row, column), boundary(first + row, n, h, H, C)
            tau = load(tensors.tau + number * K, i, i < K, ACC)[None, :]
            keep_state(outputs.states, number + REVERSE * H, St, j, K, V)
            if REVERSE:
                upstream = link.v.T
                det = read_state(St, link.zk, COLUMNS > V, DOT) + matmul(upstream, link.W, DOT)
                dvt = matmul(det, link.X, DOT)
                if outputs.o is not None:
                    write_tile(o, row, column, dvt.T)
                St = tau * St + matmul(upstream, link.fq, DOT) + matmul(-dvt, link.fk, DOT)
            else:
                held, read = read_state(St, link.fk, COLUMNS > V, DOT), matmul(St, link.fq.T, DOT)
                et = matmul(link.v.T - held, link.X.T, DOT)
                if outputs.o is not None:
                    write_tile(o, row, column, (read + matmul(et, link.W.T, DOT)).T)
                if outputs.u is not None:
                    write_tile(e, row, column, et.T)
                St = tau * St + matmul(et, link.zk, DOT)
        if ill < chunks:
            chunk = nth_chunk(span, ill, REVERSE)
            keep_state(outputs.states, boundary(chunk.first, n, h, H, C) + REVERSE * H, St, j, K, V)
            St = kda_by_tokens(St, tensors, outputs, chunk, h, j, scale, EPS, TOP, LOWER, GROUP, H, K, V, REVERSE)
        done = ill + 1
    store_if_wanted(outputs.final, state, St.T, inside)


# %% [markdown]
# ### Launching
#
# The rows of $\tau$ are filed by the plan's boundaries, and the backward pass will use them again. So both passes must
# cut alike. Both cut into segments only up to 16 programs, as Gated DeltaNet's backward pass does.


# %% tags=["ops"] module="recurrences.delta.kda.chain"
def plan_kda(tensors: KdaTensors, cu_seqlens: Tensor | None, options: Kda) -> tuple[Chain, Plan]:
    k, v = tensors.k, tensors.v
    constants = gate_constants(options) | {"GROUP": group_size(k, v), "TMA": halves_are_tuned(k, v), "REVERSE": False}
    chain = Chain(kda_states_kernel, tensors, options.scale, halves_chain_tiles(k, v), constants)
    return chain, plan_delta(chain, cu_seqlens, options.segment, most_programs=16, group=options.group)


def run_kda(inputs: DeltaInputs, initial: Tensor | None, cu_seqlens: Tensor | None, options: Kda) -> Any:
    """The output and the final state, then all that the chain read, and the states that entered a rank's slice."""
    check_bounds(cu_seqlens, total=inputs.v.shape[1])
    o, final = allocate_outputs(inputs.k, inputs.v, cu_seqlens, options.keep_final)
    made = allocate_kda_wy(inputs.k, inputs.v, cu_seqlens)
    entering = allocate_entering(inputs.k, inputs.v, initial, options.group)
    if not is_traced(o):
        chain, plan = plan_kda(kda_tensors(inputs, *made), cu_seqlens, options)
        chain.inputs.tau.zero_()  # some rows belong to no chunk, and an operator's results must repeat
        run_kda_wy(chain.inputs, plan, options)
        run_chunks(chain, plan, initial=initial, into=Outputs(*unless_empty(o, final)), entering=entering)
        clear_tail(cu_seqlens, o)
    return o, final, *made, entering


# %% [markdown]
# ## Checks
#
# The third check has keys that recur, with no decay. Two keys at $\beta = 1.9$ have a gain above 4, so they go token by
# token. With 32 keys the gain stays low, and only the test for kept errors catches $\beta = 2$. One key at 1.45, and 32
# keys at 1.75, stay on the fast path. A last check has keys that round as badly as they can.
# [The next chapter](12_kda_backward.py#Checks) checks the reverse chain.


# %% tags=["checks"] module="recurrences.delta.kda.chain"
def kda_forward(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **others: Any) -> tuple[Tensor, Tensor]:
    """`chunk_kda`, so far with no backward pass and no gates."""
    options = Kda(k.shape[3] ** -0.5, others.get("use_qk_l2norm_in_kernel", False), keep_final=True)
    o, final, *_ = run_kda(DeltaInputs(q, k, v, g, beta), others["initial_state"], others["cu_seqlens"], options)
    return o, final


@lab.check(
    lab.case(shape=(2, 36, 1, 20, 7)),
    lab.case(shape=(1, 70, 1, 128, 64), dtype=BF16),
    lab.case(shape=(1, 36, 2, 8, 12), dtype=FP16, lengths=[0, 33, 3], group=2, use_qk_l2norm_in_kernel=True),
    lab.full_size(shape=(2, 2048, 16, 128, 128), dtype=BF16),
)
def kda_forward_matches_reference(**options: Any) -> None:
    assert_outputs_match(kda_forward, chunk_kda_ref, kda_inputs(**options))


@lab.check(*(lab.case(decays=each) for each in DECAYS[3:]))
def kda_forward_takes_any_decay(decays: tuple[float, ...]) -> None:
    assert_outputs_match(kda_forward, chunk_kda_ref, with_decays(kda_inputs((1, 40, 1, 8, 5)), decays))


@lab.check(
    lab.case(keys=1, beta=1.45, tolerance=0.03),
    lab.case(keys=2, beta=1.9, tolerance=0.004),
    lab.case(keys=32, beta=2.0, tolerance=0.004, K=128),
    *(lab.full_size(keys=keys, beta=2.0, tolerance=0.004, K=128, T=4000) for keys in (2, 32, 4000)),
    lab.full_size(keys=32, beta=1.75, tolerance=0.02, K=128, T=4000),
)
def kda_takes_recurring_keys(keys: int, beta: float, tolerance: float, K: int = 64, T: int = 128) -> None:
    inputs = kda_inputs((1, T, 1, K, 64), BF16, use_qk_l2norm_in_kernel=True)
    k = inputs["k"][:, :keys].repeat(1, T // keys, 1, 1)
    inputs |= {"q": k, "k": k, "g": 0 * inputs["g"], "beta": torch.full_like(inputs["beta"], beta)}
    (o, _), (exact, _) = kda_forward(**inputs), lab.evaluate_exactly(chunk_kda_ref, inputs, None).values()
    lab.assert_close(o.flatten(), exact.flatten(), dtype=BF16, tolerance=tolerance)


@lab.check(lab.case(beta=1.9, T=256), *(lab.full_size(beta=beta, T=2048) for beta in (1.75, 1.9, 1.94)))
def kda_takes_keys_that_round_badly(beta: float, T: int) -> None:
    """64 orthogonal keys in turn. Once rounded, each has a squared length that is off by 0.5%."""
    inputs = kda_inputs((1, T, 1, 64, 64), BF16, use_qk_l2norm_in_kernel=True)
    pair = torch.tensor([[1, 0.8046875], [-0.8046875, 1]]).to(inputs["k"])
    k = torch.block_diag(*[pair] * 32).repeat(T // 64, 1)[None, :, None]
    inputs |= {"k": k, "g": 0 * inputs["g"], "beta": torch.full_like(inputs["beta"], beta)}
    (o, _), (exact, _) = kda_forward(**inputs), lab.evaluate_exactly(chunk_kda_ref, inputs, None).values()
    assert (o - exact).norm() / exact.norm() < (0.02 if beta < 1.8 else 0.004)


# %%
lab.run(kda_forward_matches_reference, kda_forward_takes_any_decay)
lab.run(kda_takes_recurring_keys, kda_takes_keys_that_round_badly)

# %% [markdown]
# A plausible mistake is to find the error from the state before it has faded. That is another rule, and the comparison
# sees it on a single token.

# %%
step = kda_inputs((1, 1, 1, 8, 5))
S, k, v, g = step["initial_state"][0, 0], step["k"][0, 0].T, step["v"][0, 0], step["g"][0, 0].T
with lab.rejected():
    lab.assert_close(g.exp() * S + step["beta"][0] * k @ (v - k.T @ S), chunk_kda_ref(**step)[1][0, 0])

# %% [markdown]
# [The operators' chapter](13_kda_operators.py#Performance) times the forward pass.
#
# ## Takeaways
#
# - The more the WY kernel prepares, the less a chain has to wait for. The price is passes over HBM, and shared memory.
# - A slow path that starts from the inputs trusts nothing that the fast one has rounded.
#
# ## Exercises
#
# **1.** Write one link of the reverse chain, in `float32`, with no transposed state. There are 16 tokens, keys of 32
# and values of 64. Store $dv$, and replace $dS'$ by $dS$.


# %%
# The checker of exercise 1. Run it before the cell below.
@lab.exercise(hint="Both X and W are transposed here, and the last term is subtracted.")
def one_link_back(kernel):
    reads, erases, writes = lab.randn(3, 16, 32)
    inverse, weights = lab.randn(2, 16, 16).tril()
    factor, upstream, state = lab.randn(32, 1).sigmoid(), lab.randn(16, 64), lab.randn(32, 64)
    right_dv = inverse.T @ (writes @ state + weights.T @ upstream)
    right_dS, result = factor * state + reads.T @ upstream - erases.T @ right_dv, lab.unwritten(16, 64)
    kernel[(1,)](reads, erases, writes, inverse, weights, factor, upstream, state, result)
    lab.assert_close(result, right_dv, name="dv")
    lab.assert_close(state, right_dS, name="dS")


# %% tags=["exercise"]
@jit
def my_link_kernel(fq_ptr, fk_ptr, zk_ptr, X_ptr, W_ptr, tau_ptr, do_ptr, dS_ptr, dv_ptr):
    values = tl.arange(0, 16)[:, None] * 64 + tl.arange(0, 64)[None, :]
    # Load the tiles, find the errors' gradient and then dv, and update the state's gradient.
    tl.store(dv_ptr + values, tl.load(do_ptr + values))


one_link_back.attempt(my_link_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# Swapping the two indices in an address loads a tile already transposed.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 1, in code
@jit
def link_back_kernel(fq_ptr, fk_ptr, zk_ptr, X_ptr, W_ptr, tau_ptr, do_ptr, dS_ptr, dv_ptr):
    t, i, j = tl.arange(0, 16), tl.arange(0, 32), tl.arange(0, 64)
    keys, pairs = t[:, None] * 32 + i[None, :], t[:, None] + t[None, :] * 16
    values, state = t[:, None] * 64 + j[None, :], i[:, None] * 64 + j[None, :]
    do, dS = tl.load(do_ptr + values), tl.load(dS_ptr + state)
    de = matmul(tl.load(zk_ptr + keys), dS, tl.float32) + matmul(tl.load(W_ptr + pairs), do, tl.float32)
    dv = matmul(tl.load(X_ptr + pairs), de, tl.float32)
    tl.store(dv_ptr + values, dv)
    change = matmul(tl.load(fq_ptr + keys).T, do, tl.float32) - matmul(tl.load(fk_ptr + keys).T, dv, tl.float32)
    tl.store(dS_ptr + state, tl.load(tau_ptr + i)[:, None] * dS + change)


one_link_back.verify(link_back_kernel)

# %% [markdown]
# ## Sources
#
# - [fla's KDA](https://github.com/fla-org/flash-linear-attention/tree/main/fla/ops/kda) can run the chain of its
#   gated delta rule, given a decay for each feature.
