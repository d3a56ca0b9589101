# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # GLA's backward pass
#
# **Needs:** [GLA: a decay for each feature](08_gla.py).
#
# With a scalar decay, the gradients of $q$, $k$ and $v$ were each a run of the forward kernel. Now only that of $v$ is.
# The other two, and the decay's, come from going back through the levels.

# %%
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fla_book import lab
from fla_book.checks.common.inputs import BF16
from fla_book.checks.recurrences.halves import level_masks, weights_by_halves
from fla_book.checks.recurrences.linear.forward import DECAYS, with_decays
from fla_book.checks.recurrences.linear.gla.forward import gla_inputs
from fla_book.ops.common.memory import load_operand
from fla_book.ops.common.numerics import as_operand, matmul, operand_dtype
from fla_book.ops.common.varlen import clear_tail
from fla_book.ops.recurrences.chunks import load_rows, store_rows
from fla_book.ops.recurrences.decay import clamp_decay
from fla_book.ops.recurrences.driver import Chain, Outputs, run_chunks
from fla_book.ops.recurrences.halves import (
    as_matrix,
    as_summand,
    beside,
    crosses,
    fade,
    halves_are_tuned,
    halves_constants,
    is_reader,
    serves,
)
from fla_book.ops.recurrences.linear.gla.forward import GlaInputs, chunk_at, prepare_gla
from fla_book.ops.recurrences.linear.gla.reference import chunk_gla_ref
from fla_book.ops.recurrences.segments import Plan
from fla_book.ops.recurrences.states import allocate_states, state_tile
from fla_book.runtime import allocate_gradients, cdiv, is_traced, jit, operator, side_by_side, unless_empty

# %% [markdown]
# ## The derivation
#
# ### Between chunks
#
# Write $\mathit{fq}$ for $f \odot q$, and $\mathit{zk}$ for $z \odot k$. A chunk is $o = \mathit{fq}\, S + W v$ and
# $S' = \tau \odot S + \mathit{zk}^\top v$. Its transpose is
#
# $$
# dv = \mathit{zk}\; dS' + W^\top do, \qquad dS = \tau \odot dS' + \mathit{fq}^\top do .
# $$
#
# That is the chain again, with $\mathit{fq}$ and $\mathit{zk}$ swapped. Once both chains have left their states at
# every boundary, the chunks no longer depend on each other:
#
# $$
# d\mathit{fq} = do\, S^\top, \qquad d\mathit{zk} = v\, dS'^\top, \qquad dW = do\, v^\top .
# $$

# %%
fq, zk, v, do, W, S, dnext = lab.randn(7, 5, 5, dtype=torch.float64)
tau = lab.randn(5, 1, dtype=torch.float64)
go_back = torch.func.vjp(lambda v, S, fq, zk, W: (fq @ S + W @ v, tau * S + zk.T @ v), v, S, fq, zk, W)[1]
found = zk @ dnext + W.T @ do, tau * dnext + fq.T @ do, do @ S.T, v @ dnext.T, do @ v.T
for ours, exact in zip(found, go_back((do, dnext)), strict=True):
    lab.assert_close(ours, exact)

# %% [markdown]
# ### Through a factor
#
# Every factor has the form $F = \exp(M g)$, and scales some tile $x$. If $d$ is the gradient of $F \odot x$, then
#
# $$
# dx = F \odot d, \qquad dg = M^\top (x \odot dx) .
# $$
#
# In words, $x \odot dx$ is a token's share, and each step gets the shares of all whose factors cross it.
# That settles $f$ and $z$. As $\tau$ crosses all the steps, each also gets $\tau$ times the row sums of $S \odot dS'$.
#
# ### Through a level
#
# At one level each token either reads or writes. So let $x$ hold the readers' rows of $q$ and the writers' rows of $k$.
# A reader's gradient sums over its writers, through $dW$, and a writer's over its readers, through $dW^\top$. If we
# mirror the lower triangle of $dW$ into the upper one, and keep the pairs that the level serves, then one matmul with
# $F \odot x$ gives both. We check that against autograd.

# %%
q, k, logits = lab.randn(3, 8, 5, dtype=torch.float64)
g, dW = -logits.exp(), lab.randn(8, 8, dtype=torch.float64).tril()
mirrored = dW.tril(-1) + dW.tril(-1).T
dq, dk, dg = dW.diag()[:, None] * k, dW.diag()[:, None] * q, torch.zeros_like(g)
for level in range(3):
    reads, M, served = level_masks(level, g)
    F, x = (M @ g).exp(), torch.where(reads, q, k)
    dx = F * ((mirrored * served) @ (F * x))
    dq, dk, dg = dq + reads * dx, dk + ~reads * dx, dg + M.T @ (x * dx)
for ours, exact in zip((dq, dk, dg), torch.func.vjp(weights_by_halves, q, k, g)[1](dW), strict=True):
    lab.assert_close(ours, exact)

# %% [markdown]
# [The shorter formula](06_backward_form.py#A-shortcut-that-fails) for $dg$ is now the reverse running sum of
# $q \odot dq - k \odot dk$, and it fails as before. Here it is with decays of −5, and gradients in `bfloat16`.

# %%
dq, dk, dg = torch.func.vjp(weights_by_halves, q, k, torch.full_like(g, -5))[1](dW)
lab.assert_close((q * dq - k * dk).flip(0).cumsum(0).flip(0), dg, tolerance=1e-9)
with lab.rejected():
    lab.assert_close((q * dq.to(BF16) - k * dk.to(BF16)).flip(0).cumsum(0).flip(0), dg, tolerance=0.05)

# %% [markdown]
# ## The cost
#
# We hold nothing from the forward pass, and making the weights again takes 5.5 passes. The forward chain takes 4 and
# the reverse one 6.5, each including 2 for its states. The last kernel reads five tensors and both sets of states, and
# writes three, which is 12. That makes 28, or 0.62 ms, for a floor of 9. The last kernel also has three matmuls at each
# level, so it may well be limited by its instructions, and not by HBM.
#
# ## The kernel
#
# These three pieces are the formulas above. `shares_of_steps` is given its mask already transposed. No factor here is
# above 1, so nothing is infinite, and we may mask by multiplying with 0 or 1. That takes fewer instructions than
# `tl.where`, so `through_level` does it, and so do the sums for `dq` and `dk` below.


# %% tags=["ops"] module="recurrences.halves"
@jit
def mirror(pairs: tl.tensor, DOT: tl.constexpr) -> tl.tensor:
    """What lies below the diagonal, on both sides of it, as an operand."""
    t = tl.arange(0, pairs.shape[0])
    below = as_operand(tl.where(t[:, None] > t[None, :], pairs, 0), DOT)
    return below + below.T


@jit
def through_level(mirrored: tl.tensor, x: tl.tensor, F: tl.tensor, level: tl.tensor, DOT: tl.constexpr) -> tl.tensor:
    """The gradient of x, which holds this level's readers and writers."""
    t = tl.arange(0, x.shape[0])
    served = mirrored * as_matrix(serves(t[:, None], t[None, :], level), mirrored, mirrored.dtype)
    return F * matmul(served, F * x, DOT)


@jit
def shares_of_steps(Mt: tl.tensor, shares: tl.tensor, layout_of: tl.tensor, DOT: tl.constexpr) -> tl.tensor:
    """For each step, the sum of the shares of the tokens that its row of Mt marks."""
    return matmul(as_matrix(Mt, layout_of, DOT), shares, DOT)


# %% [markdown]
# A program takes one chunk, one head, and one block of the features. It has many tiles alive at once, so the block is
# only 32 wide. Each block's program makes $dW$ for itself, from tiles that it has to load anyway. Its sums start from a
# zero that the compiler cannot see, which works around
# [a fault of Triton 3.6's assembler](../3_delta_rules/07_delta_gradients.py#When-the-compiler-is-wrong).


# %% tags=["ops"] module="recurrences.linear.gla.backward"
class GlaKept(NamedTuple):
    do: Tensor
    states: Tensor
    dnext: Tensor  # each chunk's dS′, under the number of its S


@jit(do_not_specialize=["N", "T"])
def gla_bwd_inputs_kernel(
    inputs: tl.tuple,
    kept: tl.tuple,
    gradients: tl.tuple,
    cu_seqlens: tl.tensor,
    scale: tl.float64,
    N: tl.int64,
    T: tl.int64,
    GROUP: tl.constexpr,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    C: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    LEVELS: tl.constexpr,
    UNROLL: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    DOT: tl.constexpr = inputs.v.dtype.element_ty
    program, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(K, BK)
    chunk, i = chunk_at(program // blocks, cu_seqlens, N, T, GROUP, H, C), program % blocks * BK + tl.arange(0, BK)
    if chunk.is_empty:
        return
    zero = 0 * T.to(ACC)
    dW, dtau = tl.zeros([C, C], ACC) + zero, tl.zeros([BV, BK], ACC)
    dfq, dzk = tl.zeros([C, BK], ACC) + zero, tl.zeros([C, BK], ACC) + zero
    for column in tl.range(0, V, BV, num_stages=2):
        j = column + tl.arange(0, BV)
        do, v = load_rows(kept.do, chunk.rows, j, V), load_rows(inputs.v, chunk.rows, j, V)
        state, inside = state_tile(chunk.number, j, i, V, K)
        St, dSt = load_operand(kept.states, state, inside), load_operand(kept.dnext, state, inside)
        dW += matmul(do, v.T, DOT)
        dfq += matmul(do, St, DOT)
        dzk += matmul(v, dSt, DOT)
        dtau += St.to(ACC) * dSt

    t, s = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :]
    q = beside(load_rows(inputs.q, chunk.key_rows, i, K), dfq)
    k = beside(load_rows(inputs.k, chunk.key_rows, i, K), dfq)
    g = clamp_decay(load_rows(inputs.g, chunk.rows, i, K).to(ACC))
    summands, through_tau = as_summand(g, DOT), tl.exp(tl.sum(g, axis=0)) * tl.sum(dtau, axis=0)
    dq, dk = scale.to(ACC) * fade(s <= t, summands, dW) * dfq, fade(s > t, summands, dW) * dzk
    dg = through_tau[None, :] + shares_of_steps(s >= t, q * dq, dW, DOT) + shares_of_steps(s < t, k * dk, dW, DOT)

    dW *= scale.to(ACC)
    own, mirrored = tl.sum(tl.where(s == t, dW, 0), axis=1)[:, None], mirror(dW, DOT)
    dq += own * k
    dk += own * q
    for level in tl.range(0, LEVELS, num_stages=1, loop_unroll_factor=UNROLL):
        reads = is_reader(t, level)
        x = tl.where(reads, q, k)
        dx = through_level(mirrored, x, fade(crosses(t, s, level), summands, mirrored), level, DOT)
        dq += tl.where(reads, 1.0, 0.0) * dx
        dk += tl.where(reads, 0.0, 1.0) * dx
        dg += shares_of_steps(crosses(s, t, level), x * dx, mirrored, DOT)
    store_rows(gradients.q, chunk.rows, i, K, dq)
    store_rows(gradients.k, chunk.rows, i, K, dk)
    store_rows(gradients.g, chunk.rows, i, K, dg)


# %% [markdown]
# ## Launching
#
# The two chains do not need each other, and one alone seldom fills the GPU. So if they are long, they run side by side
# in two *streams*, which are queues of launches that may overlap. The kernel gives each head of $v$ its own $dq$ and
# $dk$, which we then sum over each group.


# %% tags=["ops"] module="recurrences.driver"
def run_together(plan: Plan, first: Callable[[], object], second: Callable[[], object]) -> None:
    """Two runs of the driver. Segments fill the GPU anyway, and a short chain is not worth a second stream."""
    if plan.cut_from is None and plan.T >= 2048:
        side_by_side(plan.v, first, second)
    else:
        first()
        second()


# %% tags=["ops"] module="recurrences.halves"
def halves_backward_constants(k: Tensor, v: Tensor) -> dict[str, Any]:
    V = v.shape[3]
    # At least two blocks: if the loop over them is gone, the assembler of Triton 3.6 breaks the later matmuls.
    return halves_constants(k, v, block=32) | {"V": V, "BV": min(V // 2, 64) if halves_are_tuned(k, v) else 16}


# %% tags=["ops"] module="recurrences.linear.gla.backward"
class Gla(NamedTuple):
    scale: float
    keep_final: bool = False
    v_first: bool = False  # only the recurrent kernel takes its states that way
    segment: int | None = None
    group: str | None = None


def reversed_gla(forward: Chain, do: Tensor) -> Chain:
    faded = forward.inputs
    swapped = faded._replace(q=faded.k, k=faded.q, v=do)
    return forward._replace(inputs=swapped, constants={"REVERSE": True}, reverse=True)


def run_gla_gradients(inputs: GlaInputs, kept: GlaKept, gradients: GlaInputs, plan: Plan, scale: float) -> None:
    k, v = inputs.k, inputs.v
    constants, by_head = halves_backward_constants(k, v), gradients
    if constants["GROUP"] > 1:
        dq, dk = (v.new_empty(inputs.g.shape, dtype=operand_dtype(v)) for _ in range(2))
        by_head = gradients._replace(q=dq, k=dk)
    programs = plan.slots(constants["C"]) * v.shape[2] * cdiv(k.shape[3], constants["BK"])
    gla_bwd_inputs_kernel[(programs,)](inputs, kept, by_head, plan.cu_seqlens, scale, plan.N, plan.T, **constants)
    if constants["GROUP"] > 1:
        gradients.q.copy_(by_head.q.unflatten(2, (k.shape[2], constants["GROUP"])).sum(3))
        gradients.k.copy_(by_head.k.unflatten(2, (k.shape[2], constants["GROUP"])).sum(3))


@operator
def gla_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    do: Tensor,
    dfinal: Tensor | None,
    wanted: list[bool],
    options: Gla,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    wants_q, wants_k, wants_v, wants_g, wants_initial = wanted
    needs_states = wants_q or wants_k or wants_g
    made = [needs_states, needs_states, wants_v, wants_g, wants_initial]
    dq, dk, dv, dg, dinitial = allocate_gradients([q, k, v, g, initial], made)
    if not is_traced(v):
        inputs, do = GlaInputs._make(each.contiguous() for each in (q, k, v, g)), do.contiguous()
        forward, plan = prepare_gla(inputs, cu_seqlens, options.scale, options.segment, options.group)
        go_back = functools.partial(run_chunks, reversed_gla(forward, do), plan, initial=dfinal)
        into = Outputs(*unless_empty(dv, dinitial))
        if needs_states:
            states, dstates = (allocate_states(k, v, plan.N, forward.tiles.C) for _ in range(2))
            go_forth = functools.partial(run_chunks, forward, plan.alone, initial=initial, into=Outputs(states=states))
            run_together(plan, functools.partial(go_back, into=into._replace(states=dstates)), go_forth)
            gradients = GlaInputs._make([dq, dk, dv, *unless_empty(dg)])
            run_gla_gradients(inputs, GlaKept(do, states, dstates[1:]), gradients, plan, options.scale)
        else:
            go_back(into=into)
        clear_tail(cu_seqlens, dq, dk, dv, dg)
    return dq, dk, dv, dg, dinitial


# %% [markdown]
# ## Checks
#
# Each gradient is judged against its own size. So with a decay of −27, that of $g$ must be right although it is near
# $10^{-12}$. [The next chapter](10_gla_operators.py#Checks) tries every shape that we ship.


# %% tags=["checks"] module="recurrences.linear.gla.backward"
@lab.check(*(lab.case(decays=each) for each in DECAYS), lab.case(decays=(-5,), dtype=BF16))
def gla_gradients_take_any_decay(decays: tuple[float, ...], dtype: torch.dtype = torch.float32) -> None:
    inputs = with_decays(gla_inputs((1, 36, 1, 16, 5), dtype), decays)
    names = "q", "k", "v", "g", "initial_state"
    do, dfinal = torch.randn_like(inputs["v"]), torch.randn_like(inputs["initial_state"])
    arguments: Any = [*map(inputs.get, names), None, do, dfinal, [True] * 5, Gla(0.25)]
    gradients = gla_backward(*arguments)
    exact = lab.evaluate_exactly(chunk_gla_ref, inputs, [do, dfinal])
    for name, ours in zip(names, gradients, strict=True):
        expected, tolerance = exact[f"gradient of {name}"].to(ours.dtype), 2 * lab.TOLERANCES[dtype]
        lab.assert_close(ours.flatten(), expected.flatten(), tolerance=tolerance, name=name)


# %%
lab.run(gla_gradients_take_any_decay)

# %% [markdown]
# ## Takeaways
#
# - The gradient through $\exp(M g)$ is a matmul with $M^\top$.
# - Where each token has one role, one symmetric matrix carries the gradients of both roles.
# - A formula that adds and then subtracts can be right on paper, and useless where the true result is small.
#
# ## Exercises
#
# **1.** Why does the diagonal of $dW$ add nothing to $dg$?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# A token fades the state before it writes, so its own read of that write crosses no step. In the shorter formula this
# largest term is in both $q \odot dq$ and $k \odot dk$, and has to cancel.
#
# </details>
#
# **2.** Write a kernel for the backward pass of $f \odot q$ on one chunk of 16 tokens and 32 features. It is given $q$,
# $g$ and the upstream gradient `d`, and stores $dq$ and $dg$.


# %%
# The checker of exercise 2. Run it before the cell below.
@lab.exercise(hint="A step is crossed by the factor of its own token, and by those of all later ones.")
def through_the_factor(kernel):
    queries, upstream, decays = lab.randn(16, 32), lab.randn(16, 32), -lab.randn(16, 32).sigmoid()
    results = lab.unwritten(16, 32), lab.unwritten(16, 32)
    kernel[(1,)](queries, decays, upstream, *results)
    expected = torch.func.vjp(lambda a, b: b.cumsum(0).exp() * a, queries, decays)[1](upstream)
    for name, result, right in zip(("dq", "dg"), results, expected, strict=True):
        lab.assert_close(result, right, name=name)


# %% tags=["exercise"]
@jit
def my_factor_kernel(q_ptr, g_ptr, d_ptr, dq_ptr, dg_ptr):
    at = tl.arange(0, 16)[:, None] * 32 + tl.arange(0, 32)[None, :]
    # Find f, scale d by it, and give each step the shares q * dq of the tokens that cross it.
    tl.store(dq_ptr + at, tl.load(d_ptr + at))
    tl.store(dg_ptr + at, tl.load(d_ptr + at))


through_the_factor.attempt(my_factor_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# For $f$, multiplying by $M$ is a running sum, and multiplying by $M^\top$ is one in reverse.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 2, in code
@jit
def factor_backward_kernel(q_ptr, g_ptr, d_ptr, dq_ptr, dg_ptr):
    at = tl.arange(0, 16)[:, None] * 32 + tl.arange(0, 32)[None, :]
    dq = tl.exp(tl.cumsum(tl.load(g_ptr + at), axis=0)) * tl.load(d_ptr + at)
    tl.store(dq_ptr + at, dq)
    tl.store(dg_ptr + at, tl.cumsum(tl.load(q_ptr + at) * dq, axis=0, reverse=True))


through_the_factor.verify(factor_backward_kernel)

# %% [markdown]
# ## Sources
#
# - The shorter formula for the decay's gradient is the one in the GLA kernels of
#   [fla](https://github.com/fla-org/flash-linear-attention), which keep its terms in `float32`.
