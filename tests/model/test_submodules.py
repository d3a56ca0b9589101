"""A hook, a patch or an adapter on any submodule takes effect, as it would in a model with nothing fused."""

import copy
import functools
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.modules import module as every_module
from torch.nn.utils import parametrize, prune

from fla_book import RWKV7, lab
from fla_book.checks.rwkv7.language_model import random_model
from fla_book.runtime import recorded_launches

# Each of these is linear in its weights, so doubling its output is the same as doubling them.
FUSED = ["head", "ln_out", *(f"blocks.0.{name}" for name in ("ln0", "ln1", "ln2", "att.ln_x", "ffn.key", "ffn.value"))]


@pytest.fixture
def model():
    torch.manual_seed(0)
    model = random_model(20, 16, 1, 8, kind=RWKV7)
    model.kernels = False
    return model


@pytest.fixture
def batch():
    return lab.labels(20, 2, 1, 5).unbind()


def doubled(model, *names):
    """A copy that needs no hook to double these modules' outputs."""
    model = copy.deepcopy(model)
    for name in names:
        for weight in model.get_submodule(name).parameters():
            weight.data *= 2
    return model


def assert_same_results(model, expected, batch, call=None):
    """The loss, and the gradients of a weight before every changed module and of one among them."""
    losses = (call or model.loss)(*batch), expected.loss(*batch)
    lab.assert_close(*losses)
    for name in ("emb.weight", "blocks.0.att.output.weight"):
        weights = model.get_parameter(name), expected.get_parameter(name)
        gradients = [torch.autograd.grad(*each, retain_graph=True)[0] for each in zip(losses, weights, strict=True)]
        lab.assert_close(*gradients, tolerance=1e-4, name=name)


class Twice(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return 2 * self.inner(x)


def by_hook(module):
    module.register_forward_hook(lambda module, inputs, output: 2 * output)
    return module


def by_patch(module):
    module.forward = lambda x: 2 * type(module).forward(module, x)
    return module


def by_subclass(module):
    class Doubling(type(module)):
        def forward(self, x):
            return 2 * super().forward(x)

    module.__class__ = Doubling
    return module


def by_parametrization(module):
    for name in dict(module.named_parameters()):
        parametrize.register_parametrization(module, name, Twice(nn.Identity()))
    return module


def by_pruning(module):
    """The pruned weight is made again by each call, so it follows an update to the original."""
    for name in dict(module.named_parameters()):
        prune.identity(module, name)
        module.get_parameter(f"{name}_orig").data *= 2
    return module


def change(model, way, *names):
    for name in names:
        model.set_submodule(name, way(model.get_submodule(name)))


@pytest.mark.parametrize("way", [by_hook, by_patch, by_subclass, by_parametrization, by_pruning, Twice])
@pytest.mark.parametrize("name", FUSED)
def test_a_changed_module_takes_effect(model, batch, name, way):
    expected = doubled(model, name)
    change(model, way, name)
    assert_same_results(model, expected, batch)


def test_with_the_kernels_packed_and_checkpointed(model, batch):
    expected = doubled(model, *FUSED)
    change(model, by_hook, *FUSED)
    model.kernels = model.checkpointing = True
    assert_same_results(model, expected, (*batch, lab.bounds_of([3, 2])))


def test_compiled_whole(model, batch):
    expected = doubled(model, *FUSED)
    for name, way in zip(FUSED, [by_hook, by_patch, by_subclass, Twice] * 2, strict=True):
        change(model, way, name)
    model.checkpointing = True
    assert_same_results(model, expected, batch, torch.compile(model.loss, fullgraph=True, backend="eager"))


def test_under_autocast_a_hook_that_only_watches_changes_little(model, batch):
    with torch.autocast(lab.DEVICE.type, torch.bfloat16):
        expected = model(batch[0])[0]
        with every_module.register_module_forward_hook(lambda *_: None):
            logits = model(batch[0])[0]
    assert logits.dtype == expected.dtype
    lab.assert_close(logits, expected, tolerance=0.05)


@pytest.mark.parametrize("kind", [nn.LayerNorm, nn.GroupNorm])
def test_a_patched_class_takes_effect(model, batch, kind):
    names, forward = [name for name in FUSED if type(model.get_submodule(name)) is kind], kind.forward
    expected = doubled(model, *names).loss(*batch)
    with mock.patch.object(kind, "forward", functools.wraps(forward)(lambda self, x: 2 * forward(self, x))):
        lab.assert_close(model.loss(*batch), expected)


@pytest.mark.filterwarnings("ignore:.*backward hook")
@pytest.mark.parametrize("hook", ["forward_pre_hook", "forward_hook", "full_backward_pre_hook", "full_backward_hook"])
@pytest.mark.parametrize("is_global", [False, True])
def test_every_kind_of_hook_runs_once(model, batch, hook, is_global, request):
    modules, seen = [model.get_submodule(name) for name in FUSED], []
    if is_global:
        registers = [getattr(every_module, f"register_module_{hook}")]
    else:
        registers = [getattr(each, f"register_{hook}") for each in modules]
    for register in registers:
        request.addfinalizer(register(lambda module, *_: seen.append(module)).remove)
    model.loss(*batch).backward()
    assert [seen.count(each) for each in modules] == [1] * len(FUSED)


def test_a_hook_may_be_removed_before_a_checkpointed_backward(model, batch):
    expected, model.checkpointing = copy.deepcopy(model), True

    def watched_loss(*batch):
        with model.blocks[0].ln2.register_forward_hook(lambda *_: None):
            return model.loss(*batch)

    assert_same_results(model, expected, batch, watched_loss)


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("head", lambda: nn.Linear(16, 20)),
        ("blocks.0.ffn.key", lambda: nn.Linear(16, 64)),
        ("blocks.0.ffn.value", lambda: nn.Linear(64, 16)),
        ("blocks.0.ln2", lambda: nn.RMSNorm(16)),
        ("blocks.0.ln2", lambda: nn.LayerNorm(16, elementwise_affine=False)),
        ("blocks.0.ln2", lambda: nn.LayerNorm(16, bias=False)),
        ("blocks.0.att.ln_x", lambda: nn.GroupNorm(1, 16)),
        ("blocks.0.att.ln_x", lambda: nn.GroupNorm(2, 16, affine=False)),
    ],
)
def test_another_of_pytorchs_modules_does_what_its_call_would(model, batch, name, make):
    model.set_submodule(name, make().to(lab.DEVICE))
    expected = copy.deepcopy(model)
    change(expected, nn.Sequential, name)
    assert_same_results(model, expected, batch)


def test_only_the_changed_module_loses_its_kernel(model, batch):
    model.kernels = True
    by_hook(model.blocks[0].att.ln_x)
    with recorded_launches() as launches:
        model(batch[0][:, :1])
    names = {launch.kernel.__name__ for launch in launches}
    assert "squared_relu_kernel" in names
    assert "gated_group_norm_kernel" not in names


def test_lora_from_peft_equals_its_merged_weights(model, batch):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["key", "value", "head", "emb"], init_lora_weights=False)
    adapted = peft.get_peft_model(model, config)
    merged = copy.deepcopy(adapted).merge_and_unload()
    for model.kernels in (False, True):
        lab.assert_close(loss := adapted.loss(*batch), merged.loss(*batch))
        gradients = torch.autograd.grad(loss, [each for each in adapted.parameters() if each.requires_grad])
        assert all(each.any() for each in gradients)
    model.kernels = False
    assert torch.equal(*(each.generate([1, 2], 9, temperature=0) for each in (adapted, merged)))


def test_generating_shows_a_hook_on_the_model_every_token(model):
    read, expected = [], model.generate([1, 2, 3], 9, temperature=0)
    model.register_forward_pre_hook(lambda module, inputs: read.extend(inputs[0][0].tolist()))
    assert torch.equal(model.generate([1, 2, 3], 9, temperature=0), expected)
    assert read == expected[:-1].tolist()


def test_generating_takes_a_wrapped_embedding(model):
    expected = model.generate([1, 2, 3], 9, temperature=0)
    change(model, nn.Sequential, "emb")
    assert torch.equal(model.generate([1, 2, 3], 9, temperature=0), expected)


@pytest.mark.parametrize("kernels", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("tokens_before", [0, 2])
def test_a_hook_runs_for_each_token_of_a_stream(model, kernels, tokens_before):
    """On a GPU, a stream this long would otherwise replay a graph."""
    model.kernels, calls = kernels, []
    expected, steps = model.generate([1], 10, temperature=0), model.stream([1], 10, temperature=0)
    first = [next(steps) for _ in range(tokens_before)]
    model.ln_out.register_forward_hook(lambda *_: calls.append(None))
    assert torch.equal(torch.cat([*first, *steps]), expected[1:])
    assert len(calls) == 10 - tokens_before
