"""Checkpoints: exchanged with the `rwkv` package, in the forms that others save them, and damaged."""

import argparse
import errno
import os
import pathlib
import resource
import signal
import subprocess
import sys
import zipfile

import pytest
import torch
import torch.utils.serialization

from fla_book import RWKV7, lab
from fla_book.checks.rwkv7.block import randomised


@pytest.fixture
def model():
    torch.manual_seed(0)
    return randomised(RWKV7(50, 32, 3, 16, inner_widths=(8, 12, 4, 24, 96)))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pth"


# In a process of its own, because importing the package changes torch's global settings.
ASK_RWKV = """
import torch
for name in ("script", "script_method"):  # it names these even with its JIT off, and newer torch has dropped them
    vars(torch.jit).setdefault(name, lambda function: function)
from rwkv.model import RWKV
model = RWKV("model", "cpu fp32")
logits, state = model.forward(torch.load("tokens.pt").tolist(), None, full_output=True)
tuned = model.generate_zero_state()
tuned[1::3] = torch.load("state.pth").values()  # its RWKV-7 keeps S as [H, V, K], as RWKV-PEFT's kernel does
tuned_logits, _ = model.forward(torch.load("tokens.pt").tolist(), tuned, full_output=True)
torch.save([logits, *model.forward(7, state), tuned_logits], "answers.pt")
"""


def test_the_rwkv_package_gives_our_logits(model, path):
    pytest.importorskip("rwkv")
    model.save(path)
    torch.save(tokens := torch.randint(50, (20,)), path.with_name("tokens.pt"))
    torch.save({f"blocks.{n}.att.time_state": torch.randn(2, 16, 16) for n in range(3)}, path.with_name("state.pth"))
    environment = os.environ | {"RWKV_V7_ON": "1", "RWKV_JIT_ON": "0"}
    subprocess.run([sys.executable, "-c", ASK_RWKV], cwd=path.parent, env=environment, check=True)
    expected, expected_next, their_state, expected_tuned = torch.load(path.with_name("answers.pt"))
    for kernels in (True, False):
        ours = RWKV7.load(path, kernels=kernels, device=lab.DEVICE).requires_grad_(False)
        logits, state = ours(tokens[None].to(lab.DEVICE))
        following, state = ours(torch.tensor([[7]], device=lab.DEVICE), state)
        lab.assert_close(logits[0].cpu(), expected)
        lab.assert_close(following[0, 0].cpu(), expected_next)
        lab.assert_close(state[-1][1][0].mT.cpu(), their_state[-2])
    ours.load_time_state(path.with_name("state.pth"))
    lab.assert_close(ours(tokens[None].to(lab.DEVICE))[0][0].cpu(), expected_tuned)


def prefixed(prefix, weights):
    return {prefix + name: each for name, each in weights.items()}


UNUSED = {
    "blocks.0.att.v0": torch.ones(1, 1, 32),
    "blocks.0.att.v1": torch.ones(32, 9),
    "blocks.0.att.v2": torch.ones(9, 32),
}
FORMS = {
    "as saved": lambda weights: weights,
    "bfloat16": lambda weights: {name: each.bfloat16() for name, each in weights.items()},
    "float16": lambda weights: {name: each.half() for name, each in weights.items()},
    "the first layer's value residual": lambda weights: weights | UNUSED,
    "flat rows": lambda weights: {name: each.squeeze() for name, each in weights.items()},
    "wrappers' prefixes": lambda weights: {f"module._orig_mod.{name}": each for name, each in weights.items()},
    "Lightning's": lambda weights: {
        "epoch": 3,
        "state_dict": prefixed("model.", weights),
        "optimizer_states": [{"state": {0: {"step": torch.ones(())}}}],
        "hyper_parameters": {"args": argparse.Namespace(n_layer=3)},
    },
    "a training loop's": lambda weights: {"step": 9, "model_state_dict": prefixed("net.module.rwkv.", weights)},
    "under 'model'": lambda weights: {"model": weights | UNUSED, "optimizer": {}},
    "DeepSpeed's": lambda weights: {"module": prefixed("_forward_module.", weights), "global_steps": 9},
    "parameters": lambda weights: {name: torch.nn.Parameter(each) for name, each in weights.items()},
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_other_forms_load(model, path, form):
    weights = model.bfloat16().half().bfloat16().float().state_dict()  # numbers that every dtype holds
    torch.save(form(weights), path)
    loaded = RWKV7.load(path)
    path.write_bytes(b"")  # the model must not depend on its file
    assert (loaded.vocab_size, loaded.width, loaded.layers, loaded.head_size) == (50, 32, 3, 16)
    assert loaded.inner_widths == (8, 12, 4, 24, 96)
    for name, weight in loaded.named_parameters():
        assert weight.requires_grad
        lab.assert_close(weight, weights[name], tolerance=0, name=name)


def test_files_that_were_compressed_have_no_checksums_or_have_odd_names_load(model, path):
    model.blocks[0] = torch.compile(model.blocks[0])
    model.save(path)
    compressed, odd = path.with_name("compressed.pth"), path.with_name(os.fsdecode(b"\xff.safetensors"))
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(compressed, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        model.save(odd.with_suffix(".pth"))
    odd.with_suffix(".pth").rename(odd)  # 0.1.0 wrote torch's format under any name
    for each in (compressed, odd):
        assert all(map(torch.equal, RWKV7.load(each).parameters(), model.parameters()))


def without(weights, part):
    return {name: each for name, each in weights.items() if part not in name}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: [1, 2], "it holds a list"),
        (lambda weights: {"mine": weights}, "its entry 'mine' is of type OrderedDict"),
        (lambda weights: {"format": 1, "text_sha256": "", "weights": weights, "optimiser": {}}, "a run's training.pt"),
        (lambda weights: prefixed("a.", weights) | prefixed("b.", weights), "both a.emb.weight and b.emb.weight"),
        (lambda weights: prefixed("net.", weights) | {"gain": torch.ones(2)}, "gain, which is outside the model 'net'"),
        (lambda weights: torch.nn.Linear(2, 2).state_dict(), "it has no emb.weight"),
        (lambda weights: {"blocks.0.att.time_decay": torch.ones(2)}, "an earlier version of RWKV"),
        (lambda weights: without(weights, "2.ln2"), "it lacks blocks.2.ln2.bias, and 1 more"),
        (lambda weights: weights | {"blocks.0.ffn.s1": torch.ones(2)}, "it has the unknown blocks.0.ffn.s1"),
        (lambda weights: weights | {"head.weight": torch.ones(32, 50)}, r"head.weight has shape \[32, 50\]"),
        (lambda weights: weights | {"emb.weight": torch.ones(50, 32).char()}, "emb.weight is a torch.int8 tensor"),
        (lambda weights: {"path": pathlib.Path()}, "holds Python objects"),
    ],
)
def test_a_foreign_file_is_named(model, path, change, message):
    torch.save(change(model.state_dict()), path)
    with pytest.raises(ValueError, match=f"model.pth .*{message}"):
        RWKV7.load(path)


def flipped(data, index, bit):
    changed = bytearray(data)
    changed[index] ^= bit
    return changed


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[:100], "is truncated: it ends after 100 bytes"),
        (lambda data: data[:-1], "is truncated"),
        (lambda data: data[:70] + bytes(500) + data[570:], "is damaged"),
        (
            lambda data: data[:-20_000] + bytes(8) + data[-19_992:],
            "is damaged: its entry .* does not match its checksum",
        ),
        (lambda data: flipped(data, -38, 1), "is damaged"),
        (
            lambda data: flipped(data, data.rindex(b"PK\x01\x02", 0, data.rindex(b"/data/0")) + 38, 0x10),
            "is damaged: its entry .* is marked as a folder",
        ),
        (lambda data: b"<!DOCTYPE html>", "begins with b'<!DOCTYPE html>'"),
    ],
)
def test_a_damaged_file_is_named(model, path, change, message):
    model.save(path)
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(ValueError, match=f"model.pth {message}"):
        RWKV7.load(path)


def test_a_save_that_runs_out_of_room_leaves_the_old_file(model, path):
    path.write_bytes(b"old")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(OSError, match=f"{os.strerror(errno.EFBIG)}.*model.pth'"):
            model.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert [each.read_bytes() for each in path.parent.iterdir()] == [b"old"]


def test_saving_writes_through_a_link(model, path):
    path.symlink_to(path.with_name("real.pth"))
    model.save(path)
    assert path.is_symlink()
    assert torch.load(path.with_name("real.pth"), weights_only=True).keys() == model.state_dict().keys() | UNUSED


@pytest.mark.parametrize("layers", [1, 2])
def test_the_file_has_what_the_official_trainer_asks_for(layers, path):
    """RWKV-LM's trainer loads strictly, and gives every layer a value residual, the first included."""
    model = RWKV7(50, 32, layers, 16, inner_widths=(8, 12, 4, 24, 96)).bfloat16()
    model.save(path)
    saved = torch.load(path)
    added = {name: (each.shape, each.dtype) for name, each in saved.items() if name not in model.state_dict()}
    shapes = {"v0": (1, 1, 32), "v1": (32, 4), "v2": (4, 32)}
    assert added == {f"blocks.0.att.{name}": (shape, torch.bfloat16) for name, shape in shapes.items()}
    assert RWKV7.load(path).inner_widths == model.inner_widths


@pytest.mark.parametrize("layers", [1, 2])
def test_a_file_with_no_unused_weights_loads_and_is_saved_with_them(layers, path):
    model = randomised(RWKV7(50, 32, layers, 16))
    torch.save(dict(model.state_dict()), path)
    loaded = RWKV7.load(path)
    assert all(map(torch.equal, loaded.parameters(), model.parameters()))
    loaded.save(path)
    assert torch.load(path)["blocks.0.att.v1"].shape == (32, 32)


def test_a_model_that_could_not_be_loaded_is_not_saved(model, path):
    path.write_bytes(b"old")
    torch.nn.utils.parametrizations.weight_norm(model.blocks[0].att.key)
    with pytest.raises(ValueError, match="no longer has the official layout: it lacks blocks.0.att.key.weight"):
        model.save(path)
    assert path.read_bytes() == b"old"


def test_the_longest_name_can_be_saved(model, path):
    model.save(longest := path.with_name("é" * 125 + "a.pth"))
    assert torch.equal(RWKV7.load(longest).emb.weight, model.emb.weight)


@pytest.mark.parametrize("path", [None, b"model.pth"])
def test_a_path_of_another_type_is_named(model, path):
    for function in (model.save, RWKV7.load):
        with pytest.raises(TypeError, match="path is of type .*; expected a str or a Path"):
            function(path)
