"""No host synchronisation, CUDA graphs, `torch.compile` and `opcheck`."""

import dataclasses
from unittest import mock

import pytest
import torch
import torch._inductor.config
from sampling import affordable, assert_same_bits, forward_and_backward, small_calls, upstream_for

import fla_book
from fla_book.lab.checks import DEVICE
from fla_book.lab.examples import Sample
from fla_book.lab.gradients import as_leaves, evaluate, same_draws
from fla_book.lab.inputs import bounds_of, randn
from fla_book.runtime.registration import Operator

# Inductor needs a C++ compiler on a CPU, which a reader's machine may lack.
BACKEND = "inductor" if DEVICE.type == "cuda" else "aot_eager"


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    with torch._inductor.config.patch(fallback_random=True):  # or Inductor would draw other seeds than eager code
        yield


def test_contents_are_not_read_on_the_host(example):
    """Meta tensors have no contents to read."""
    for arguments in small_calls(example):
        on_meta = {name: each.to("meta") if torch.is_tensor(each) else each for name, each in arguments.items()}
        if example.reads_bounds(arguments):
            with pytest.raises(ValueError, match="cu_seqlens is a meta tensor"):
                example.operator(**on_meta)
        else:
            shapes = [[each.shape for each in forward_and_backward(example, a).values()] for a in (on_meta, arguments)]
            assert shapes[0] == shapes[1]


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(6))
def test_graph_replay_follows_new_contents(example, seed):
    """Capturing also proves that nothing synchronises."""
    static, new = (example.arguments(Sample(each, H=2, D=16, seed=seed)) for each in ([16, 2000, 48], [2000, 0, 64]))
    if example.reads_bounds(static):
        pytest.skip("the output's shape depends on the data")
    upstream = upstream_for(example, static)
    evaluate(example.operator, static, upstream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = evaluate(example.operator, static, upstream)
    for name, value in new.items():
        if torch.is_tensor(value):
            static[name].copy_(value)
    with same_draws():
        graph.replay()
    assert_same_bits(replayed, evaluate(example.operator, new, upstream))


def test_refilled_bounds_are_followed(example):
    old, new = (affordable(example, Sample(lengths)) for lengths in ([16, 48], [48, 16]))
    evaluate(example.operator, old, None)
    for name, value in new.items():
        if torch.is_tensor(value):
            old[name].data.copy_(value)
    assert_same_bits(evaluate(example.operator, old, None), evaluate(example.operator, new, None))


@pytest.mark.parametrize("dynamic", [False, True])
def test_compile_fullgraph(example, dynamic):
    for arguments in list(small_calls(example))[:4]:
        compiled = torch.compile(example.operator, fullgraph=True, dynamic=dynamic, backend=BACKEND)
        upstream = upstream_for(example, arguments)
        assert_same_bits(evaluate(compiled, arguments, upstream), evaluate(example.operator, arguments, upstream))


def test_compiled_code_serves_new_lengths(example):
    compiled = torch.compile(example.operator, fullgraph=True, dynamic=True, backend=BACKEND)
    compiled(**affordable(example, Sample([400, 21, 300], H=2, D=16)))
    with torch.compiler.set_stance("fail_on_recompile"):
        for lengths in ([900, 4, 450, 11], [1200, 1, 5]):
            arguments = affordable(example, Sample(lengths, H=2, D=16))
            assert_same_bits(evaluate(compiled, arguments, None), evaluate(example.operator, arguments, None))


def test_operators_compile_on_a_length_that_depends_on_data():
    def chain(x, cu_seqlens):
        total = fla_book.pack_sequence(x, cu_seqlens).shape[0]
        tokens = fla_book.squared_relu(fla_book.pack_sequence(x, cu_seqlens, total=total))[None]
        tokens = fla_book.chunk_global_cumsum(tokens, cu_seqlens=cu_seqlens)
        tokens = fla_book.chunk_local_cumsum(tokens, 4, cu_seqlens=cu_seqlens)
        return fla_book.unpack_sequence(tokens[0], cu_seqlens), fla_book.mean_pooling(tokens, 4, cu_seqlens)

    arguments = {"x": randn(3, 9, 2), "cu_seqlens": bounds_of([9, 0, 5])}
    upstream = [torch.randn_like(each) for each in chain(**arguments)]
    compiled = torch.compile(chain, fullgraph=True, backend=BACKEND)
    assert_same_bits(evaluate(compiled, arguments, upstream), evaluate(chain, arguments, upstream))


@pytest.mark.parametrize("operator", [fla_book.mean_pooling, fla_book.chunk_local_cumsum])
def test_a_chunk_size_that_follows_the_length_compiles_once(operator):
    compiled = torch.compile(lambda x: operator(x, x.shape[1]), fullgraph=True, dynamic=True, backend=BACKEND)
    compiled(randn(1, 5, 2))
    with torch.compiler.set_stance("fail_on_recompile"):
        x = randn(1, 40, 2)
        assert torch.equal(compiled(x), operator(x, 40))


def test_activation_checkpointing(example):
    def checkpointed(**arguments):
        # torch rewinds a GPU's generator only if it finds a tensor on that GPU among the positional arguments.
        return torch.utils.checkpoint.checkpoint(lambda each: example.operator(**each), arguments, use_reentrant=False)

    for arguments in small_calls(example):
        dataclasses.replace(example, operator=checkpointed).assert_matches_reference(arguments)


@pytest.mark.of_kernels
def test_opcheck(example):
    for arguments in list(small_calls(example))[:2]:
        with mock.patch.object(Operator, "__call__", autospec=True, side_effect=Operator.__call__) as spy:
            evaluate(example.operator, arguments, upstream_for(example, arguments))
        last_calls = {
            call.args[0]: call.args[0].signature.flattened(call.args[1:], call.kwargs) for call in spy.call_args_list
        }
        assert last_calls
        for operator, inputs in last_calls.items():
            inputs = [each.detach().clone() if torch.is_tensor(each) else each for each in inputs]
            inputs = as_leaves(dict(enumerate(inputs))).values() if operator.gradients else inputs
            torch.library.opcheck(operator.registered, tuple(inputs))
