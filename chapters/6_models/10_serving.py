# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Serving from a pool of states
#
# **Needs:** [Decoding with the delta rule](../3_delta_rules/09_delta_decoding.py);
# [Back through the short convolution](../5_layers_and_losses/15_causal_conv_backward.py);
# [Generating](04_generating.py).
#
# A server writes many replies at once, since [more sequences come cheaply](03_rwkv7_decoding.py#Performance). But
# requests arrive at any time, and their replies differ in length. In this chapter we keep their states so that they can
# come and go, and build a small server on that.

# %%
import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
import triton.language as tl
from IPython.display import Markdown
from torch import Tensor, nn

from fla_book import lab
from fla_book.checks.common.inputs import BF16
from fla_book.checks.layers.causal_conv import conv_inputs
from fla_book.checks.recurrences.delta.chunk import model_inputs
from fla_book.checks.recurrences.delta.forward import delta_inputs
from fla_book.checks.recurrences.delta.kda.wy import kda_inputs
from fla_book.checks.recurrences.dplr.recurrent import rwkv7_inputs
from fla_book.checks.recurrences.linear.forward import attention_inputs
from fla_book.checks.recurrences.linear.gla.forward import gla_inputs
from fla_book.lab.gradients import poisoned_allocations
from fla_book.lab.reports import table
from fla_book.ops.layers.causal_conv import causal_conv1d, causal_conv1d_ref
from fla_book.ops.recurrences.delta.chunk import chunk_gated_delta_rule
from fla_book.ops.recurrences.delta.kda.operators import fused_recurrent_kda, fused_recurrent_kda_ref
from fla_book.ops.recurrences.delta.recurrent import fused_recurrent_gated_delta_rule
from fla_book.ops.recurrences.delta.reference import chunk_gated_delta_rule_ref
from fla_book.ops.recurrences.dplr.recurrent_backward import fused_mul_recurrent_rwkv7
from fla_book.ops.recurrences.dplr.reference import fused_mul_recurrent_rwkv7_ref
from fla_book.ops.recurrences.linear.gla.operators import (
    fused_recurrent_gla,
    fused_recurrent_gla_ref,
    fused_recurrent_simple_gla,
    fused_recurrent_simple_gla_ref,
)
from fla_book.runtime import jit

# %% [markdown]
# ## The problem
#
# A fixed batch would wait for its longest reply, while new requests queued behind it. So a server chooses its batch
# afresh at every step, which is called *continuous batching*.
#
# Softmax attention makes that hard, since each request's cache grows. A recurrent state has one size for ever. So all
# of them fit in one tensor, a *pool*, with a row for each request. A step then needs only a list of the rows that it
# serves.

# %% tags=["figure"]
lab.draw_boxes(
    "A batch of four, of which one is padding, points into a pool of seven rows",
    {
        "The batch's indices": [lab.Boxes("5", 0), lab.Boxes("0", 1), lab.Boxes(["−1"]), lab.Boxes("3", 2)],
        "The pool's rows": [lab.Boxes(str(row), {5: 0, 0: 1, 3: 2}.get(row), width=2) for row in range(7)],
    },
)

# %% [markdown]
# We want each step to be [one replay of a CUDA graph](03_rwkv7_decoding.py#The-graph). So the batch must keep one size,
# and the list must be a tensor on the GPU, which we refill before each replay. A place in the batch that no request
# needs is *padding*, and gets a negative index.
#
# ## Reference
#
# There is nothing to derive. We *gather* the rows into a copy, call the operator, and *scatter* the final states back
# to the same rows. This turns any of our recurrences into one that takes a pool, though it cannot take padding.


# %% tags=["checks"] module="scaling.serving"
def through_copies(function: Callable[..., Any]) -> Callable[..., Any]:
    def gathering(state_pool: Tensor, state_indices: Tensor, **inputs: Any) -> tuple[Tensor, None]:
        o, final = function(**inputs | {"initial_state": state_pool[state_indices], "output_final_state": True})
        state_pool[state_indices] = final.to(state_pool.dtype)
        return o, None

    return gathering


# %% [markdown]
# ## The cost
#
# A step [costs what a copy of its states does](../3_delta_rules/09_delta_decoding.py#The-cost). The gather is another
# such copy, and the scatter is a third. For 256 requests with 32 heads of 128 × 128:

# %%
bytes_per_ms = lab.recorded("squared_relu_speed").machine.bytes_per_second / 1e3
one_copy = 2 * 256 * 32 * 128 * 128 * 4 / bytes_per_ms
print(f"{one_copy:.2f} ms in place, and {3 * one_copy:.2f} ms through copies, in every layer")

# %% [markdown]
# ## A first kernel
#
# [A recurrent kernel](../3_delta_rules/09_delta_decoding.py#A-first-kernel) already works out its state's address from
# its sequence's number. It need only look up the row first, and use that. This one takes a token of the gated delta
# rule, with one head. A program for padding returns at once. The others write their state where they read it, with a
# [barrier](../2_linear_attention/05_segments.py#Joining) in between.


# %%
@jit
def first_pool_kernel(input_ptrs, pool_ptr, indices_ptr, o_ptr, K: tl.constexpr, V: tl.constexpr):
    q_ptr, k_ptr, v_ptr, g_ptr, beta_ptr = input_ptrs
    n, i, j = tl.program_id(0), tl.arange(0, K)[:, None], tl.arange(0, V)
    row = tl.load(indices_ptr + n)
    if row < 0:
        return
    state_ptrs = pool_ptr + (row * K + i) * V + j
    q, k, v = tl.load(q_ptr + n * K + i), tl.load(k_ptr + n * K + i), tl.load(v_ptr + n * V + j)
    S = tl.exp(tl.load(g_ptr + n)) * tl.load(state_ptrs)
    S += k * (tl.load(beta_ptr + n) * (v - tl.sum(k * S, axis=0)))[None, :]
    tl.debug_barrier()  # every thread must have read the old state
    tl.store(state_ptrs, S)
    tl.store(o_ptr + n * V + j, tl.sum(q * S, axis=0))


# %% [markdown]
# Of three sequences, the last is padding. So the reference gets the first two, and a copy of the pool.

# %%
step = delta_inputs((3, 1, 1, 8, 16))
step = {name: step[name] for name in ("q", "k", "v", "g", "beta")}
pool, indices, o = lab.randn(5, 1, 8, 16), torch.tensor([3, 0, -1], device=lab.DEVICE), lab.unwritten(3, 1, 1, 16)
copy, first_two = pool.clone(), {name: each[:2] for name, each in step.items()}
first_pool_kernel[(3,)](tuple(step.values()), pool, indices, o, K=8, V=16)
lab.assert_close(o[:2], through_copies(chunk_gated_delta_rule_ref)(copy, indices[:2], **first_two, scale=1.0)[0])
lab.assert_close(pool, copy)

# %% [markdown]
# ## The kernels that ship
#
# Every recurrent function, and the convolution, takes `state_pool` and `state_indices` in place of an initial state.
# They share [a few helpers](../2_linear_attention/10_gla_operators.py#Where-the-states-are), which add four things.
#
# - **An index is never trusted.** The host cannot check one without waiting for the GPU, and a graph's replay runs no
#   Python at all. So in the kernel, `pool_row` treats an index beyond the pool as padding. On a CPU the host does
#   check, and raises for such an index, or for one that is repeated.
# - **Padding gets zeros.** Our first kernel left its outputs unwritten, and the next layer would have read whatever was
#   there.
# - **Rows may lie far apart.** A server may keep all of a request's states side by side, so that one layer's pool is a
#   slice of a larger tensor. So the kernels take the stride from row to row, and their offsets have 64 bits.
# - **PyTorch is told.** The runtime's `pool_operator` is like `operator`, but declares that the pool is overwritten, so
#   `torch.compile` keeps the calls in order. The old states are gone, so there can be no gradient, and a call that
#   wants one raises.
#
# Can one program overwrite what another has yet to read? In a recurrence, each program reads and writes its own columns
# of one state. In [the convolution](../5_layers_and_losses/14_causal_conv.py#The-kernel), only the program of a
# sequence's first chunk reads the state, and that one writes it. So programs never race, unless two sequences have one
# row.
#
# ## Checks
#
# One check serves the convolution, Gated DeltaNet,
# [linear attention and GLA](../2_linear_attention/10_gla_operators.py), [KDA](../3_delta_rules/13_kda_operators.py) and
# [RWKV-7](../4_dplr/02_dplr_recurrent_backward.py). We spread the initial states over a pool whose rows have gaps
# between them. The second sequence is padding. Afterwards the other sequences' rows must hold their final states, and
# every other number must be as it was.


# %% fold="Each operator, with its reference and its inputs" tags=["checks"] module="scaling.serving"
def gk_inputs(**options: Any) -> dict[str, Any]:
    return {"gk" if name == "g" else name: each for name, each in gla_inputs(**options).items()}


POOLED: dict[str, tuple[Any, Any, Any]] = {
    "linear attention": (fused_recurrent_simple_gla, fused_recurrent_simple_gla_ref, attention_inputs),
    "GLA": (fused_recurrent_gla, fused_recurrent_gla_ref, gk_inputs),
    "Gated DeltaNet": (fused_recurrent_gated_delta_rule, chunk_gated_delta_rule_ref, model_inputs),
    "KDA": (fused_recurrent_kda, fused_recurrent_kda_ref, kda_inputs),
    "RWKV-7": (fused_mul_recurrent_rwkv7, fused_mul_recurrent_rwkv7_ref, rwkv7_inputs),
    "convolution": (causal_conv1d, causal_conv1d_ref, conv_inputs),
}


# %% fold="Comparing a pool with the reference" tags=["checks"] module="scaling.serving"
def spread_out(states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Some memory, a pool within it, and the rows of the pool that hold these states."""
    N, *row = states.shape
    memory = lab.randn(N + 2, 2, *row, dtype=states.dtype)
    indices = torch.arange(N, 0, -1, device=states.device, dtype=torch.int32)
    memory[indices, 1] = states
    return memory, memory[:, 1], indices


def assert_pool_matches(function: Any, reference: Any, inputs: dict[str, Any], padding: int = -1) -> None:
    """`padding` is the index of the second sequence."""
    exact_o, exact_final = lab.evaluate_exactly(reference, inputs, None).values()
    memory, pool, indices = spread_out(inputs["initial_state"])
    before, bounds = memory.clone(), inputs["cu_seqlens"]
    exact_o[1 if bounds is None else (0, slice(*bounds[1:3].tolist()))] = 0
    is_real = torch.arange(len(indices), device=indices.device) != 1
    pooled = {"initial_state": None, "state_pool": pool, "state_indices": indices.where(is_real, padding)}
    with poisoned_allocations():
        o, final = function(**inputs | pooled)
    before[indices[is_real], 1] = pool[indices[is_real]]
    assert torch.equal(memory, before), "memory outside the sequences' own rows was changed"
    lab.assert_close(pool[indices[is_real]], exact_final[is_real], dtype=pool.dtype, name="the states")
    lab.assert_close(o, exact_o, dtype=o.dtype, name="the output")
    assert final is None


# %% [markdown]
# The cases have one token for each sequence or several, and an empty sequence, whose row must stay as it is. Those with
# `v_first` keep their states [transposed](../2_linear_attention/03_states.py), as `[V, K]`.


# %% tags=["checks"] module="scaling.serving"
RECURRENT = list(POOLED)[:5]


@lab.check(
    *(lab.case(name=name, shape=(1, 7, 2, 6, 5), lengths=[3, 2, 0, 1]) for name in RECURRENT),
    *(lab.case(name=name, shape=(3, 1, 2, 6, 5), v_first=True) for name in RECURRENT[1:]),
    lab.case(name="GLA", shape=(2, 1, 2, 6, 5)),  # the padding comes last
    lab.case(name="convolution", shape=(1, 42, 6), lengths=[18, 20, 0, 2]),
    lab.case(name="convolution", shape=(3, 1, 6), dtype=BF16),
    *(lab.full_size(name=name, shape=(64, 1, 32, 128, 128), dtype=BF16) for name in RECURRENT[1:]),
    lab.full_size(name="Gated DeltaNet", shape=(64, 1, 32, 128, 128), dtype=BF16, group=2, as_models_call=True),
    lab.full_size(name="RWKV-7", shape=(64, 1, 32, 64, 64), dtype=BF16, v_first=True),
    lab.full_size(name="convolution", shape=(256, 1, 8192), dtype=BF16, has="initial_state"),
)
def pools_match_reference(name: str, v_first: bool = False, **options: Any) -> None:
    function, reference, make = POOLED[name]
    inputs = make(**options)
    if v_first:
        inputs |= {"initial_state": inputs["initial_state"].mT, "state_v_first": True}
    assert_pool_matches(function, reference, inputs)


# %%
lab.run(pools_match_reference)

# %% [markdown]
# It is tempting to hand the indices straight to PyTorch, as our reference does. But there $-1$ means the last row, so
# padding would overwrite some request's state.

# %%
with lab.rejected():
    on_copies = through_copies(chunk_gated_delta_rule_ref)
    assert_pool_matches(on_copies, chunk_gated_delta_rule_ref, delta_inputs((3, 1, 1, 6, 5)))

# %% [markdown]
# ## A small server
#
# We need a model. Ours has random weights, and layers like Gated DeltaNet's with one head. A layer is given its
# convolution and its rule as functions, so the caller decides where their states are. `output_of` makes such a
# function: it adds any arguments that say where, and returns only the output.


# %% tags=["checks"] module="scaling.serving"
class TinyModel(nn.Module):
    def __init__(self, vocabulary: int, D: int, depth: int) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocabulary, D), nn.Linear(D, vocabulary, bias=False)
        self.projections = nn.ModuleList(nn.Linear(D, 3 * D + 2) for _ in range(depth))
        self.taps = nn.Parameter(torch.randn(depth, 3 * D, 4))

    def forward(self, tokens: Tensor, layers: list[tuple[Any, Any]]) -> Tensor:
        """The likeliest token to follow each row."""
        x = self.embedding(tokens)
        for projection, taps, (convolve, rule) in zip(self.projections, self.taps, layers, strict=True):
            qkv, g, beta = projection(x).split([len(taps), 1, 1], dim=2)
            q, k, v = convolve(qkv, taps, activation="silu")[:, :, None].chunk(3, dim=3)
            o = rule(q, k, v, g=-g.sigmoid() / 8, beta=beta.sigmoid(), use_qk_l2norm_in_kernel=True)
            x = x + nn.functional.rms_norm(o[:, :, 0], x.shape[2:])
        return self.head(x[:, -1]).argmax(1)


def output_of(function: Any, **where: Any) -> Callable[..., Tensor]:
    return lambda *arguments, **options: function(*arguments, **options, **where)[0]


# %% [markdown]
# Each layer has two pools, one for the convolution's states and one for the rule's. A request that joins gets a free
# row, the same in every pool. Its prefill is by chunks, and gives the reply's first token. `keeping_state` copies the
# final states to its row, which also wipes out what the last request left there.


# %% tags=["checks"] module="scaling.serving"
@dataclasses.dataclass
class Request:
    text: list[int]  # the prompt, and then the reply so far
    length: int  # of the whole text, when it is done
    row: int = -1


def keeping_state(function: Any, row: Tensor) -> Callable[..., Tensor]:
    def prefill(*arguments: Any, **options: Any) -> Tensor:
        o, final = function(*arguments, **options, output_final_state=True)
        row.copy_(final[0])
        return o

    return prefill


# %% [markdown]
# On a GPU, the step of decoding is recorded once as a graph. That needs a first run, to compile the kernels. We make it
# with a batch that is all padding, so it harms no state.


# %% tags=["checks"] module="scaling.serving"
def replayable(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    if lab.DEVICE.type != "cuda":
        return step
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


# %% [markdown]
# Each step of the server admits the waiting requests that it has free rows for, and then serves a batch. If more are
# running than a batch holds, they take turns. A request that is done gives its row back. No state ever moves: only
# `tokens` and `indices` are refilled.


# %% tags=["checks"] module="scaling.serving"
class Server:
    def __init__(self, model: TinyModel, rows: int, batch: int) -> None:
        (depth, channels, W), D = model.taps.shape, model.head.in_features
        self.model, self.free = model, list(range(rows))
        self.waiting, self.running = collections.deque[Request](), collections.deque[Request]()
        self.pools = [(lab.unwritten(rows, channels, W), lab.unwritten(rows, 1, D, D)) for _ in range(depth)]
        self.tokens = torch.zeros(batch, 1, dtype=torch.int64, device=lab.DEVICE)
        self.indices = torch.full((batch,), -1, device=lab.DEVICE)
        pooled = functools.partial(output_of, state_indices=self.indices)
        layers = [
            (pooled(causal_conv1d, state_pool=inputs), pooled(fused_recurrent_gated_delta_rule, state_pool=states))
            for inputs, states in self.pools
        ]
        self.decode = replayable(lambda: model(self.tokens, layers))

    def prefill(self, request: Request) -> int:
        request.row = row = self.free.pop()
        layers = [
            (keeping_state(causal_conv1d, inputs[row]), keeping_state(chunk_gated_delta_rule, states[row]))
            for inputs, states in self.pools
        ]
        return int(self.model(self.tokens.new_tensor([request.text]), layers))

    def extend(self, request: Request, token: int) -> None:
        request.text.append(token)
        if len(request.text) < request.length:
            self.running.append(request)
        else:
            self.free.append(request.row)

    def step(self) -> None:
        while self.waiting and self.free:
            request = self.waiting.popleft()
            self.extend(request, self.prefill(request))
        batch = [self.running.popleft() for _ in range(min(len(self.running), len(self.indices)))]
        spare = len(self.indices) - len(batch)
        self.tokens.copy_(torch.tensor([[each.text[-1]] for each in batch] + [[0]] * spare))
        self.indices.copy_(torch.tensor([each.row for each in batch] + [-1] * spare))
        for request, token in zip(batch, self.decode().tolist(), strict=False):
            self.extend(request, token)


# %% [markdown]
# What matters is that no request can tell that it had company. So we write each reply again with no server, no state
# and no kernel, by giving the references its whole text for every token. One request arrives at each step. There are
# five, for three rows and a batch of two, so some must wait, take turns, and inherit a used row.


# %% tags=["checks"] module="scaling.serving"
def reply_alone(model: TinyModel, prompt: list[int], length: int) -> list[int]:
    text, layers = (
        list(prompt),
        [(output_of(causal_conv1d_ref), output_of(chunk_gated_delta_rule_ref))] * len(model.taps),
    )
    while len(text) < length:
        text.append(int(model(torch.tensor([text], device=lab.DEVICE), layers)))
    return text


def serve(server: Server, requests: list[Request]) -> list[list[int]]:
    """Returns the indices of each step."""
    arriving, history = collections.deque(requests), []
    while arriving or server.waiting or server.running:
        if arriving:
            server.waiting.append(arriving.popleft())
        server.step()
        history.append(server.indices.tolist())
    return history


@lab.check()
def each_request_gets_its_own_tokens() -> None:
    model = TinyModel(vocabulary=50, D=16, depth=2).to(lab.DEVICE).requires_grad_(False)
    asked = [(torch.randint(50, (T,)).tolist(), T + new) for T, new in [(5, 7), (1, 5), (9, 4), (2, 1), (3, 5)]]
    requests = [Request(list(prompt), length) for prompt, length in asked]
    serve(Server(model, rows=3, batch=2), requests)
    assert [each.text for each in requests] == [reply_alone(model, *each) for each in asked]


# %%
lab.run(each_request_gets_its_own_tokens)

# %% [markdown]
# Here are the rows that such a server's batch holds at each step, for four requests.

# %%
model = TinyModel(vocabulary=50, D=16, depth=1).to(lab.DEVICE).requires_grad_(False)
print(*serve(Server(model, rows=3, batch=2), [Request([1], length) for length in (6, 4, 5, 3)]))

# %% [markdown]
# ## Performance
#
# We time one step of the gated delta rule on scattered rows of a pool. The alternative is our own kernel between a
# gather and a scatter. fla's function takes no indices, so it runs between them too.


# %% tags=["checks"] module="scaling.serving"
def in_a_pool(inputs: dict[str, Any]) -> dict[str, Any]:
    states = inputs["initial_state"]
    pool = torch.cat([states, torch.zeros_like(states[:16])])
    indices = torch.randperm(len(pool), device=lab.DEVICE)[: len(states)]
    return inputs | {"initial_state": None, "state_pool": pool, "state_indices": indices}


@lab.benchmark(
    "One gated delta step in a pool, B × 1 × 32 × 128",
    sizes=[1, 4, 16, 64, 256, 1024],
    target=lab.NearFloor(1.05),
    decodes=True,
)
def pooled_decoding_speed(B: int = 256) -> lab.Workload:
    inputs = delta_inputs((B, 1, 32, 128, 128), BF16, group=2, use_qk_l2norm_in_kernel=True)
    inputs |= {name: inputs[name].contiguous() for name in ("q", "k")}
    peers = lab.installed_peer("fla.ops", "fused_recurrent_gated_delta_rule")
    return lab.Workload(
        fused_recurrent_gated_delta_rule,
        through_copies(chunk_gated_delta_rule_ref),
        in_a_pool(inputs),
        least_bytes=2 * inputs["initial_state"].nbytes + 3 * inputs["v"].nbytes,
        peers={name: through_copies(each) for name, each in peers.items()},
        alternatives={"through copies": through_copies(fused_recurrent_gated_delta_rule)},
    )


# %%
lab.show(pooled_decoding_speed)

# %% [markdown]
# From 64 requests on, the step in place is nearly four times as fast as one through copies, since PyTorch's gather and
# scatter are slower than plain copies. It is within 5% of the floor from 256 on. Further left, all three curves show
# only the host.
#
# ### The host's time
#
# With few requests the GPU is done long before the host has made its next call. A graph removes that time, but a server
# cannot record every step: one that mixes prompts with replies has other shapes each time. So here is what one token
# costs the host, with a state of its own and with a pool. fla's convolution is its `causal_conv1d_update`.


# %% fold="The calls that are timed" tags=["checks"] module="scaling.serving"
def fla_conv_step(update: Any, x: Tensor, weight: Tensor, initial_state: Tensor, activation: str, **_: Any) -> Any:
    return update(x, initial_state, weight=weight, activation=activation)


def one_token_times(name: str) -> dict[str, float]:
    function, reference, make = POOLED[name]
    if name == "convolution":
        inputs = make((1, 1, 8192), dtype=BF16, has="initial_state")
        peers = lab.installed_peer("fla.modules.causal_conv1d", "causal_conv1d_update", fla_conv_step)
    else:
        inputs = make(shape=(1, 1, 32, 128, 128), dtype=BF16)
        peers = lab.installed_peer("fla.ops.rwkv7" if name == "RWKV-7" else "fla.ops", function.__name__)
    plain = lab.host_microseconds(lab.Workload(function, reference, inputs, 0, peers=peers))
    pooled = lab.host_microseconds(lab.Workload(function, reference, in_a_pool(inputs), 0))
    return plain | {"in a pool": pooled["fla_book"]}


# %% tags=["checks"] module="scaling.serving"
@lab.experiment("The host's time for one token")
def one_token_host_times() -> dict[str, Any]:
    # Naming the operators ties the record to their code, so that it shows when they have changed.
    rules = fused_recurrent_simple_gla, fused_recurrent_gla, fused_recurrent_gated_delta_rule, fused_recurrent_kda
    operators = [each.__name__ for each in (*rules, fused_mul_recurrent_rwkv7, causal_conv1d)]
    return {"operators": operators, "microseconds": {name: one_token_times(name) for name in POOLED}}


# %% tags=["figure"]
def host_table(found):
    columns, rows = ("fla_book", "in a pool", "fla"), []
    for name, times in found["microseconds"].items():
        rows.append((name, *(f"{times[each]:.0f}" if each in times else "" for each in columns)))
    return Markdown(table(("µs for a call", *columns), rows))


lab.show_findings(one_token_host_times, host_table)

# %% [markdown]
# Our calls take less time than fla's, though KDA's and RWKV-7's only just. Those two columns were timed in turns.
# The pool's was timed just after them, and adds next to nothing.
#
# ## Takeaways
#
# - A state has a fixed size, so a server needs only a pool of rows and a list of the free ones.
# - Give a kernel indices, and not copies. The step is bound by memory, and copies triple it.
# - Keep what changes in tensors, and one graph serves every batch.
# - An index comes from outside. Bound it in the kernel, where the check costs nothing.
#
# ## Exercises
#
# **1.** Requests that share a prompt can share its prefill: read it once, and copy its row for each. Write that copy.
# The pool is `[rows, M]`. Copy row `sources[n]` to row `targets[n]`, unless either is negative or beyond the pool. No
# row is both a source and a target. The grid is `(N, cdiv(M, BM))`.


# %%
# The checker of exercise 1. Run it before the cell below.
@lab.exercise(hint="Put the tests of both rows into the mask, of the load as well as of the store.")
def copies_rows(kernel):
    memory = lab.randn(9, 20)
    expected = memory.clone()
    expected[[1, 4]] = memory[3].clone()
    sources, targets = torch.tensor([[2, -1, 2, 7, 5], [0, 1, 3, 4, 7]], device=lab.DEVICE)
    kernel[(5, 3)](memory[1:8], sources, targets, 7, 20, BM=8)
    lab.assert_close(memory, expected, name="memory")


# %% tags=["exercise"]
@jit
def my_copy_kernel(pool_ptr, sources_ptr, targets_ptr, rows, M, BM: tl.constexpr):
    n, m = tl.program_id(0), tl.program_id(1) * BM + tl.arange(0, BM)
    # Load both indices. If both are rows of the pool, copy this program's part.


copies_rows.attempt(my_copy_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# A bad index makes the whole mask false, so nothing is read or written. Note that a state cannot be cut back to an
# earlier token, as a cache of keys and values can. So a server must choose beforehand which prompts to keep a row for.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 1, in code
@jit
def copy_rows_kernel(pool_ptr, sources_ptr, targets_ptr, rows, M, BM: tl.constexpr):
    n, m = tl.program_id(0), tl.program_id(1) * BM + tl.arange(0, BM)
    source, target = tl.load(sources_ptr + n), tl.load(targets_ptr + n)
    inside = (m < M) & (tl.minimum(source, target) >= 0) & (tl.maximum(source, target) < rows)
    tl.store(pool_ptr + target * M + m, tl.load(pool_ptr + source * M + m, mask=inside), mask=inside)


copies_rows.verify(copy_rows_kernel)

# %% [markdown]
# **2.** Our server stops all its replies while it reads a prompt. How could a short prompt go into the same call as the
# others' single tokens?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# Pack them, with `cu_seqlens`. Every function that takes `state_pool` also takes sequences of any lengths. Zero the new
# request's row first, since the kernel starts from it. The call lasts as long as its longest sequence, so a long prompt
# is still better read by chunks.
#
# </details>
#
# ## Sources
#
# - Gyeong-In Yu and others choose a new batch at every step, in
#   [Orca](https://www.usenix.org/conference/osdi22/presentation/yu).
# - Negative indices for padding, with outputs of zero, are the convention of `selective_state_update` in
#   [Mamba's library](https://github.com/state-spaces/mamba). [Ours](../2_linear_attention/16_mamba2_decoding.py) takes
#   its `state_batch_indices` too.
