"""The gated delta rule against an outside reference: the plain PyTorch of Qwen3-Next in `transformers`."""

import inspect

import pytest
import torch

import fla_book
from fla_book.checks.recurrences.delta.forward import delta_inputs
from fla_book.lab.compare import assert_close
from fla_book.lab.gradients import evaluate, outputs_of, random_upstream

OURS = {
    "torch_chunk_gated_delta_rule": fla_book.chunk_gated_delta_rule,
    "torch_recurrent_gated_delta_rule": fla_book.fused_recurrent_gated_delta_rule,
}


@pytest.fixture
def qwen(monkeypatch):
    module = pytest.importorskip("transformers.models.qwen3_next.modeling_qwen3_next")
    for name in OURS:  # their wrappers would call fla instead, if it is installed
        monkeypatch.setattr(module, name, inspect.unwrap(getattr(module, name)))
    torch.manual_seed(0)
    return module


def assert_agree(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:  # both sides round in float32
        assert_close(actual[name].flatten(), expected[name].flatten(), tolerance=2e-5, name=name)


@pytest.mark.parametrize("name", OURS)
@pytest.mark.parametrize("options", [{}, {"group": 2, "use_qk_l2norm_in_kernel": True}], ids=["plain", "as in Qwen"])
def test_outputs_states_and_gradients(qwen, name, options):
    def theirs(q, k, v, **others):
        return getattr(qwen, name)(q, k, v, **others)

    inputs = delta_inputs((1, 70, 4 if options else 1, 16, 12), **options)
    upstream = random_upstream(outputs_of(theirs(**inputs)))
    assert_agree(evaluate(OURS[name], inputs, upstream), evaluate(theirs, inputs, upstream))


def test_their_layer_trains_with_our_kernels(qwen, monkeypatch):
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    config = qwen.Qwen3NextConfig(hidden_size=16, linear_key_head_dim=16, linear_value_head_dim=8, **heads)
    layer, (x, dy) = qwen.Qwen3NextGatedDeltaNet(config, layer_idx=0), torch.randn(2, 1, 70, 16)
    layer.A_log.data = torch.tensor([-3.0, 2.0])

    def results():
        y, (names, parameters) = layer(x), zip(*layer.named_parameters(), strict=True)
        return {"y": y} | dict(zip(names, torch.autograd.grad(y, parameters, dy), strict=True))

    expected = results()
    monkeypatch.setattr(qwen, "torch_chunk_gated_delta_rule", fla_book.chunk_gated_delta_rule)
    with fla_book.runtime.recorded_launches() as launches:
        assert_agree(results(), expected)
    assert launches
