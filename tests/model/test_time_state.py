"""A tuned initial state: its files, and the model that starts from it. test_checkpoints.py has its orientation."""

import pytest
import torch

from fla_book import RWKV7, lab
from fla_book.checks.rwkv7.language_model import random_model

NAMES = "blocks.0.att.time_state", "blocks.1.att.time_state"


@pytest.fixture
def model():
    torch.manual_seed(0)
    model = random_model(50, 16, 2, 8, kind=RWKV7)
    model.kernels = False
    return model


@pytest.fixture
def entries():
    return {name: torch.randn(2, 8, 8).bfloat16() for name in NAMES}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.pth"


@pytest.mark.parametrize("prefix", ["", "_forward_module.model."])
def test_a_state_is_saved_as_it_was_loaded(model, entries, path, prefix):
    torch.save({prefix + name: each for name, each in reversed(entries.items())}, path)
    model.load_time_state(path)
    model.save_time_state(path)
    saved = torch.load(path)
    assert tuple(saved) == NAMES
    assert all(saved[name].equal(entries[name].float()) for name in NAMES)


def test_a_state_that_was_merged_into_a_checkpoint_is_used_until_it_is_removed(model, entries, path):
    tokens, merged = lab.labels(50, 2, 3), path.with_name("merged.pth")
    untuned = model(tokens)[0]
    torch.save(model.state_dict() | entries, merged)
    torch.save(entries, path)
    model.load_time_state(path)
    loaded = RWKV7.load(merged, kernels=False, device=lab.DEVICE)
    lab.assert_close(loaded(tokens)[0], model(tokens)[0])
    assert not torch.allclose(loaded(tokens)[0], untuned, atol=0.01)
    loaded.time_state = None
    lab.assert_close(loaded(tokens)[0], untuned)


def test_generating_starts_from_it_once(model):
    torch.nn.init.normal_(model.add_time_state())
    for text in model.generate_batch([[1], [2, 3, 4]], 5, temperature=0):
        assert model(text[None, :-1])[0][0, -5:].argmax(-1).equal(text[-5:])


def test_it_trains_alone_through_the_kernels_under_autocast(model):
    time_state = model.requires_grad_(False).add_time_state().requires_grad_()
    (tokens, targets), gradients = lab.labels(50, 2, 1, 5), []
    for block in model.blocks:
        block.att.ln_x.eps = 1.0  # as in the chapter's checks in 16 bits
    for model.kernels in (False, True):
        with torch.autocast(lab.DEVICE.type, torch.bfloat16, enabled=model.kernels):
            loss = model.loss(tokens, targets, lab.bounds_of([2, 3]))
        gradients += torch.autograd.grad(loss, time_state)
    lab.assert_close(gradients[1].flatten(), gradients[0].flatten(), tolerance=0.05)
    assert [name for name, each in model.named_parameters() if each.requires_grad] == ["time_state"]


def test_resetting_clears_it(model):
    torch.nn.init.normal_(model.add_time_state())
    model.reset_parameters()
    assert not model.time_state.any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda entries: {NAMES[0]: entries[NAMES[0]]}, r"for another model: .* \[1, 2, 8, 8\], not \[2, 2, 8, 8\]"),
        (lambda entries: {NAMES[1]: entries[NAMES[1]]}, "it lacks blocks.0.att.time_state"),
        (lambda entries: entries | {NAMES[1]: torch.ones(2, 64)}, r"time_state has shape \[2, 64\]"),
        (lambda entries: entries | {"head.weight": torch.ones(2)}, "it also has head.weight"),
        (lambda entries: {"head.weight": torch.ones(2)}, "it has no blocks.0.att.time_state"),
    ],
)
def test_a_file_that_does_not_fit_is_named(model, entries, path, change, message):
    torch.save(change(entries), path)
    with pytest.raises(ValueError, match=f"state.pth is .*{message}"):
        model.load_time_state(path)
    assert model.time_state is None


def test_a_state_is_not_a_checkpoint(model, entries, path):
    with pytest.raises(ValueError, match="the model has no time_state"):
        model.save_time_state(path)
    torch.save(entries, path)
    with pytest.raises(ValueError, match="it holds only a tuned state"):
        RWKV7.load(path)


@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
def test_a_state_replaces_another_but_never_a_model(model, path, suffix):
    path = path.with_suffix(suffix)
    model.add_time_state()
    model.save_time_state(path)
    model.save_time_state(path)
    model.save(path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match="holds a model, which the state would replace"):
        model.save_time_state(path)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("training.pt", {"text_sha256": "", "optimiser": {}}),
        ("model-00001-of-00002.bin", {"emb.weight": torch.ones(2, 2)}),
    ],
)
def test_a_state_replaces_no_other_file(model, tmp_path, name, contents):
    torch.save(contents, path := tmp_path / name)
    before = path.read_bytes()
    model.add_time_state()
    with pytest.raises(ValueError, match="is not a tuned state"):
        model.save_time_state(path)
    assert path.read_bytes() == before
