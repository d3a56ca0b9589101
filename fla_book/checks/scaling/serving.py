# Extracted from chapters/6_models/10_serving.py. Edit there, and run `fla-book extract`.
"""For checks and benchmarks. Serving from a pool of states."""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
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
from fla_book.ops.layers.causal_conv import causal_conv1d, causal_conv1d_ref
from fla_book.ops.recurrences.delta.chunk import chunk_gated_delta_rule
from fla_book.ops.recurrences.delta.kda.operators import fused_recurrent_kda, fused_recurrent_kda_ref
from fla_book.ops.recurrences.delta.recurrent import fused_recurrent_gated_delta_rule
from fla_book.ops.recurrences.delta.reference import chunk_gated_delta_rule_ref
from fla_book.ops.recurrences.dplr.recurrent_backward import fused_mul_recurrent_rwkv7
from fla_book.ops.recurrences.dplr.reference import fused_mul_recurrent_rwkv7_ref
from fla_book.ops.recurrences.linear.gla.operators import fused_recurrent_gla, fused_recurrent_gla_ref
from fla_book.ops.recurrences.linear.gla.operators import fused_recurrent_simple_gla, fused_recurrent_simple_gla_ref


def through_copies(function: Callable[..., Any]) -> Callable[..., Any]:
    def gathering(state_pool: Tensor, state_indices: Tensor, **inputs: Any) -> tuple[Tensor, None]:
        o, final = function(**inputs | {"initial_state": state_pool[state_indices], "output_final_state": True})
        state_pool[state_indices] = final.to(state_pool.dtype)
        return o, None

    return gathering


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


@lab.experiment("The host's time for one token")
def one_token_host_times() -> dict[str, Any]:
    # Naming the operators ties the record to their code, so that it shows when they have changed.
    rules = fused_recurrent_simple_gla, fused_recurrent_gla, fused_recurrent_gated_delta_rule, fused_recurrent_kda
    operators = [each.__name__ for each in (*rules, fused_mul_recurrent_rwkv7, causal_conv1d)]
    return {"operators": operators, "microseconds": {name: one_token_times(name) for name in POOLED}}
