"""Context parallelism where it is easiest to get wrong, with threads for ranks. Real processes have their own file."""

import functools
import re
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fla_book
from fla_book import lab
from fla_book.checks.scaling.context import (
    OPERATORS,
    PER_TOKEN,
    RULES,
    assert_equals_whole,
    mamba_on_heads,
    on_all_ranks,
    on_one_rank,
    own_inputs,
    own_slice,
)
from fla_book.ops.recurrences import driver
from fla_book.ops.recurrences.dplr import backward as dplr_backward
from fla_book.runtime import recorded_launches


def assert_ranks_match(ranks, whole):
    lab.on_ranks(ranks, functools.partial(assert_equals_whole, whole))


# For three slices of two tokens, which is less than the convolution's width.
LAYOUTS = {
    "one through all": [6],
    "one to a slice": [2, 2, 2],
    "empty at every edge": [0, 2, 0, 2, 0, 2, 0],
    "a tail over two slices": [1],
    "empty ones in the tail": [3, 0, 0],
}


@pytest.mark.parametrize("lengths", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("name", ["Gated DeltaNet", "convolution"])
def test_sequences_may_lie_anywhere(name, lengths):
    assert_ranks_match(3, on_one_rank(name, shape=(1, 6, 1, 4, 2), lengths=lengths))


@pytest.mark.parametrize("name", OPERATORS)
def test_a_batch_with_no_states(name):
    whole = on_one_rank(name, shape=(2, 6, 1, 4, 2))
    absent = {key: None for key in whole.inputs if key in ("initial_state", "initial_states", "cache")}
    unwanted = {key: False for key in whole.inputs if key.startswith(("output_", "return_"))}
    assert_ranks_match(2, on_one_rank(name, shape=(2, 6, 1, 4, 2), changes=absent | unwanted))


@pytest.mark.parametrize("name", ["linear attention", "KDA", "convolution"])
def test_packed_sequences_with_no_initial_state(name):
    assert_ranks_match(3, on_one_rank(name, shape=(1, 9, 1, 4, 2), lengths=[1, 6, 2], changes={"initial_state": None}))


@pytest.mark.parametrize("shape", [(2, 0, 1, 4, 2), (0, 4, 1, 4, 2), (1, 4, 0, 4, 2)], ids=["T", "B", "H"])
@pytest.mark.parametrize("name", ["linear attention", "convolution"])
def test_a_size_of_zero(name, shape):
    assert_ranks_match(2, on_one_rank(name, shape=shape))


@pytest.mark.parametrize("name", RULES)
def test_slices_that_are_cut_into_segments(name):
    with (
        mock.patch.object(driver, "segment_length", lambda plan, K, tiles, fewest: tiles.C),
        mock.patch.object(dplr_backward, "most_cuts", lambda v, segment: v.shape[1]),
        recorded_launches() as launches,
    ):
        assert_ranks_match(2, on_one_rank(name, shape=(1, 72, 1, 4, 1), lengths=[2, 69]))
    assert "segment_bounds_kernel" in {each.kernel.__name__ for each in launches}


@pytest.mark.parametrize("shape", [(1, 4, 1, 70, 3), (1, 4, 1, 3, 258)], ids=["keys", "values"])
def test_wide_heads(shape):
    assert_ranks_match(2, on_one_rank("Gated DeltaNet", dtype=torch.bfloat16, shape=shape))


@pytest.mark.parametrize("lengths", [None, [4, 5, 3]], ids=["a batch", "packed"])
def test_mamba2s_documents_may_change_at_a_slices_edge(lengths):
    seq_idx = torch.tensor([[0, 0, 0, 0, 1, 1, 1, 1, 1, 2, 3, 3]], device=lab.DEVICE)
    for each in (seq_idx, seq_idx.roll(-1), seq_idx.roll(1)):
        changes = {"seq_idx": each}
        whole = on_one_rank("Mamba-2", shape=(1, 12, 1, 2, 2), lengths=lengths, changes=changes, has="z initial_states")
        assert_ranks_match(3, whole)


@pytest.mark.parametrize("name", ["Gated DeltaNet", "convolution"])
def test_a_nan_stays_in_its_sequence(name):
    """The sequences on both sides of the middle one cross ranks, and so does the tail."""
    whole = on_one_rank(name, shape=(1, 12, 1, 4, 2), lengths=[4, 3, 3])
    is_spoilt = torch.ones(12, dtype=torch.bool, device=lab.DEVICE)
    is_spoilt[4:7] = False
    for tensor in (whole.upstream[0], *(each for key, each in whole.inputs.items() if key in PER_TOKEN)):
        tensor[:, is_spoilt] = torch.nan
    results = lab.on_ranks(4, functools.partial(on_all_ranks, whole))[0]
    for key, exact in whole.exact.items():
        if key == "output 0" or key.split()[-1] in PER_TOKEN:
            lab.assert_close(results[key][:, 4:7].flatten(), exact[:, 4:7].flatten(), dtype=torch.float32, name=key)
        elif key in ("output 1", "gradient of initial_state"):
            lab.assert_close(results[key][1], exact[1], dtype=torch.float32, name=key)


@pytest.mark.parametrize(("name", "wanted"), [("linear attention", "k"), ("GLA", "v"), ("convolution", "weight")])
def test_one_gradient_alone_under_checkpointing(name, wanted):
    whole = on_one_rank(name, shape=(1, 6, 1, 4, 2), lengths=[1, 5])

    def gradient(group):
        inputs = own_inputs(whole.inputs, group)
        inputs[wanted] = inputs[wanted].detach().requires_grad_()
        outputs = checkpoint(
            lambda each: whole.function(**inputs | {wanted: each}), inputs[wanted], use_reentrant=False
        )
        upstream = own_slice(whole.upstream[0], group), whole.upstream[1] / 2
        return torch.autograd.grad(outputs, inputs[wanted], upstream)[0]

    shares = lab.on_ranks(2, gradient)
    found = torch.cat(shares, dim=1) if wanted in PER_TOKEN else sum(shares)
    lab.assert_close(found, whole.exact[f"gradient of {wanted}"], dtype=torch.float32)


def test_a_group_of_one_is_the_plain_call_and_takes_bounds_on_the_cpu():
    whole = on_one_rank("GLA", shape=(1, 6, 1, 4, 2), lengths=[1, 4])
    with lab.lone_rank(0, 1) as group:
        found = whole.function(**whole.inputs | {"cu_seqlens": whole.inputs["cu_seqlens"].cpu()}, process_group=group)
    assert all(map(torch.equal, found, whole.function(**whole.inputs)))


def test_a_rank_runs_only_its_own_sequences():
    inputs = on_one_rank("linear attention", shape=(1, 4, 1, 4, 2), changes={"initial_state": None}).inputs
    with lab.lone_rank(20, 50) as group, recorded_launches() as launches:
        fla_book.chunk_simple_gla(**inputs | {"cu_seqlens": torch.arange(0, 201, 2)}, process_group=group)
    assert {each.grid for each in launches if each.kernel.__name__ == "linear_attn_chunk_kernel"} == {(3,)}


def test_the_module_takes_a_group():
    module, x = fla_book.ShortConvolution(3, 4, device=lab.DEVICE), lab.randn(1, 8, 3)
    slices = lab.on_ranks(2, lambda group: module(own_slice(x, group), process_group=group)[0])
    lab.assert_close(torch.cat(slices, dim=1), module(x)[0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"process_group": "world"}, "process_group is of type str"),
        ({"v": None}, "v is of type NoneType"),
        ({"cu_seqlens": torch.tensor([0, 3, 9])}, "cu_seqlens ends at 9; expected at most 8"),
        ({"cu_seqlens": torch.tensor([0.0, 8.0])}, "cu_seqlens has dtype torch.float32"),
        ({"cu_seqlens": torch.tensor([0, 8])}, "initial_state has shape .* expected a row for each of the 1 sequences"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    inputs = on_one_rank("GLA", shape=(1, 4, 1, 4, 2), lengths=[1, 3]).inputs
    with lab.lone_rank(1, 2) as group, pytest.raises((TypeError, ValueError), match=f"^{message}"):
        fla_book.chunk_gla(**inputs | {"process_group": group} | changes)


def errors_of_two_ranks(call):
    """Rank 0's error, and rank 1's. A rank that raised alone would leave the other waiting, so that one is stopped."""

    def error_of(group):
        with pytest.raises((TypeError, ValueError)) as caught:
            call(group)
        assert len(group.sent) == 1, "it did not swap exactly one note"
        return str(caught.value)

    return lab.on_ranks(2, error_of)


MISTAKES = {
    "a NumPy number": (lambda _: {"dt_limit": (0.0, np.float32(2))}, r"dt_limit\[1\]=1.0, .* dt_limit\[1\]=2.0"),
    "a float for an integer": (lambda _: {"chunk_size": 256.0}, "chunk_size=256, .* chunk_size=256.0"),
    "a list for a number": (lambda _: {"chunk_size": [256]}, r"chunk_size\[0\]=256"),
    "a string for a flag": (lambda _: {"return_final_states": "True"}, "return_final_states='True'"),
    "a tensor elsewhere": (lambda given: {"A": given["A"].to("meta")}, "A as a .* on meta"),
    "bounds elsewhere": (lambda given: {"cu_seqlens": given["cu_seqlens"].to("meta")}, "cu_seqlens as a .* on meta"),
    "a sparse tensor": (lambda given: {"A": given["A"].to_sparse()}, "passes A as a"),
    "an option that we lack": (lambda _: {"return_varlen_states": True}, "refused .*return_varlen_states"),
    "an unknown keyword": (lambda _: {"dt_limits": None}, "refused .*dt_limits"),
}


@pytest.mark.parametrize(("mistake", "message"), MISTAKES.values(), ids=MISTAKES)
def test_one_ranks_mistake_raises_on_all(mistake, message):
    inputs = mamba_on_heads((1, 4, 1, 4, 2), torch.float32, [1, 3]) | {"dt_limit": (0.0, np.float32(1))}

    def call(group):
        fla_book.mamba_chunk_scan_combined(**own_inputs(inputs, group) | (mistake(inputs) if group.rank() else {}))

    assert re.match(f"process_group has ranks whose calls differ.*{message}", errors_of_two_ranks(call)[0])


@pytest.mark.parametrize(("name", "shape"), [("x", (1, 4, 2)), ("mask", (1, 3))])
def test_the_module_tells_the_other_ranks_what_it_refused(name, shape):
    module, inputs = fla_book.ShortConvolution(3, 4, device=lab.DEVICE), {"x": lab.randn(1, 4, 3)}
    mistake = {name: lab.randn(*shape)}
    told, own = errors_of_two_ranks(
        lambda group: module(**inputs | (mistake if group.rank() else {}), process_group=group)
    )
    assert own.startswith(f"{name} has")
    assert own in told


@pytest.mark.skipif(torch.__version__.startswith("2.11."), reason="that torch cannot trace a stand-in for a group")
@pytest.mark.parametrize("used", [slice(0), slice(1)], ids=["no result", "the output"])
def test_a_compiled_rank_sends_what_it_does_not_use(used):
    inputs = on_one_rank("convolution", shape=(1, 4, 1, 4, 2)).inputs

    def sent(wrap):
        with lab.lone_rank(1, 2) as group:
            wrap(lambda: fla_book.causal_conv1d(**inputs, process_group=group)[used])()
        return group.sent

    torch.compiler.reset()
    assert sent(torch.compile(fullgraph=True, backend="aot_eager")) == sent(lambda call: call)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("used", [0, 1], ids=["the output", "the final state"])
def test_vmap_of_a_gradient(used):
    whole = on_one_rank("convolution", shape=(1, 4, 1, 2, 2))
    stack = lab.randn(2, *whole.inputs["x"].shape)

    def gradients(function, inputs, stack):
        return torch.func.vmap(torch.func.grad(lambda x: function(**inputs | {"x": x})[used].square().sum()))(stack)

    def of_slice(group):
        return gradients(whole.function, own_inputs(whole.inputs, group), stack.chunk(2, dim=2)[group.rank()])

    expected = gradients(fla_book.causal_conv1d_ref, whole.inputs, stack)
    in_losses = 2 if used else 1  # both ranks hold the final state
    lab.assert_close(torch.cat(lab.on_ranks(2, of_slice), dim=2), in_losses * expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "T"), [("Gated DeltaNet", 64), ("convolution", 64), ("convolution", 2)])
def test_a_graph_can_hold_a_batch_but_not_bounds(name, T):
    whole = on_one_rank(name, shape=(1, T, 1, 16, 16))
    with lab.lone_rank(1, 2) as group:
        expected = whole.function(**whole.inputs, process_group=group)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            found = whole.function(**whole.inputs, process_group=group)
            with pytest.raises(ValueError, match="in a CUDA graph"):
                whole.function(**whole.inputs | {"cu_seqlens": torch.tensor([0, 128])}, process_group=group)
    graph.replay()
    assert all(map(torch.equal, found, expected))
