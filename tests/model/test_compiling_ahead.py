"""A first training step compiles its kernels together, and is otherwise like any other."""

from unittest import mock

import pytest
import torch
import triton
from torch.utils.checkpoint import checkpoint

from fla_book import RWKV7, lab
from fla_book.checks.rwkv7.language_model import random_model
from fla_book.lab.offline import variant
from fla_book.ops.rwkv7.language_model import train_a_twin
from fla_book.runtime import ahead, kernel, recorded_launches


@pytest.fixture(autouse=True)
def nothing_compiled_yet():
    with mock.patch.object(ahead, "_compiled_steps", set()):
        yield


def not_ahead():
    return mock.patch.object(ahead, "CAN_COMPILE", False)


def batch_for(model, B=1, packed=False):
    tokens, targets = lab.labels(model.vocab_size, 2, B, 96).unbind()
    return tokens, targets, lab.bounds_of([70, 26]) if packed else None


def rehearsal_of(model, batch):
    sizes = model.vocab_size, model.width, model.head_size, model.inner_widths
    return ahead.rehearse(train_a_twin, sizes, model.emb.weight, *batch)


@pytest.mark.parametrize(("dtype", "autocast"), [(torch.bfloat16, False), (torch.float32, True)], ids=str)
@pytest.mark.parametrize(("B", "packed"), [(2, False), (1, True)])
def test_the_twin_needs_the_same_kernels_as_the_model(dtype, autocast, B, packed):
    model = random_model(64, 128, 3, 64, dtype, RWKV7)
    batch = batch_for(model, B, packed)
    with torch.autocast(lab.DEVICE.type, torch.bfloat16, enabled=autocast):
        rehearsed = rehearsal_of(model, batch)
        with not_ahead(), mock.patch.object(kernel, "interpret"), recorded_launches() as launched:
            model.loss(*batch).backward()
    assert set(map(variant, rehearsed)) == set(map(variant, launched))


def test_a_rehearsal_leaves_no_trace():
    model, seen = random_model(kind=RWKV7), []
    batch, before = batch_for(model), torch.get_rng_state()
    model.blocks[0].register_forward_hook(lambda *_: seen.append("a module's hook"))
    with torch.autograd.graph.saved_tensors_hooks(seen.append, lambda each: each):
        assert rehearsal_of(model, batch)
    assert seen == []
    assert torch.equal(torch.get_rng_state(), before)
    assert all(each.grad is None for each in model.parameters())


def test_a_hook_for_all_modules_or_a_patched_class_sees_no_rehearsal():
    model, seen, forward = random_model(kind=RWKV7), [], torch.nn.Linear.forward
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda module, _: seen.append(module)):
        rehearsal_of(model, batch_for(model))
    with mock.patch.object(torch.nn.Linear, "forward", lambda self, x: seen.append(self) or forward(self, x)):
        rehearsal_of(model, batch_for(model))
    assert len(seen) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_only_the_first_step_compiles_ahead(use_reentrant):
    model = random_model(kind=RWKV7)
    batch, scale = batch_for(model), torch.ones((), device="cuda", requires_grad=True)
    with mock.patch.object(ahead, "compile_together", wraps=ahead.compile_together) as spy:
        for _ in range(2):
            checkpoint(lambda scale: scale * model.loss(*batch), scale, use_reentrant=use_reentrant).backward()
    assert spy.call_count == 1
    assert torch.equal(scale.grad, 2 * model.loss(*batch))


@pytest.mark.gpu
def test_the_step_finds_its_kernels_in_the_cache(tmp_path, monkeypatch):
    model, compiled = random_model(80, 48, 3, 24, torch.float16, RWKV7), []  # sizes that no other test compiles
    batch = batch_for(model)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    ahead.compile_together(rehearsal_of(model, batch))
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda cache_hit, **_: compiled.append(cache_hit))
    with not_ahead():
        model.loss(*batch).backward()
    assert compiled
    assert all(compiled)
