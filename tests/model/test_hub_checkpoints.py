"""Checkpoints as the Hugging Face hub has them: safetensors, shards, and fla's names and settings."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch

from fla_book import RWKV7
from fla_book.checks.rwkv7.block import randomised
from fla_book.checks.rwkv7.language_model import in_flas_layout

CONFIG = {"model_type": "rwkv7", "attn": None, "hidden_act": "sqrelu", "norm_eps": 1e-5, "tie_word_embeddings": False}


@pytest.fixture(scope="module")
def weights():
    torch.manual_seed(0)
    # A square low-rank matrix would fit even if it were left transposed.
    return randomised(RWKV7(50, 64, 2, 64, inner_widths=(64, 12, 4, 24, 96))).bfloat16().state_dict()


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_safetensors(weights, path):
    safetensors.torch.save_file({name: each.contiguous() for name, each in weights.items()}, path, {"format": "pt"})


def write_folder(weights, name="model.safetensors", shards=1, **config):
    write = write_safetensors if name.endswith(".safetensors") else torch.save
    Path("hub").mkdir()
    Path("hub/config.json").write_text(json.dumps(CONFIG | config, indent=2))
    homes = {each: f"{n % shards}-{name}" if shards > 1 else name for n, each in enumerate(weights)}
    for home in set(homes.values()):
        write({each: weights[each] for each in weights if homes[each] == home}, f"hub/{home}")
    if shards > 1:
        Path(f"hub/{name}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}, indent=2))


def assert_holds(path, weights):
    loaded = RWKV7.load(path).state_dict()
    assert loaded.keys() == weights.keys()
    assert [name for name in weights if not loaded[name].equal(weights[name].to(loaded[name].dtype))] == []


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_safetensors_with_the_official_names(weights, dtype):
    weights = {name: each.to(dtype) if each.ndim > 1 else each for name, each in weights.items()}
    write_safetensors(weights, "any name")
    assert_holds("any name", weights)


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_folder_in_flas_layout(weights, name, shards):
    write_folder(in_flas_layout(dict(weights)), name, shards)
    assert_holds("hub", weights)
    assert_holds(f"hub/{name}.index.json" if shards > 1 else f"hub/{name}", weights)


def test_flas_earlier_layout_has_the_mixes_in_one_weight(weights):
    flas = in_flas_layout(dict(weights))
    for attn in ("model.layers.0.attn", "model.layers.1.attn"):
        flas[f"{attn}.x_x"] = torch.stack([flas.pop(f"{attn}.x_{mix}").flatten() for mix in "rwkvag"])
    write_folder(flas)
    assert_holds("hub", weights)


def test_a_tied_head_is_the_embedding(weights):
    flas = in_flas_layout(dict(weights))
    del flas["lm_head.weight"]
    write_folder(flas, tie_word_embeddings=True)
    assert_holds("hub", weights | {"head.weight": weights["emb.weight"]})
    Path("hub/config.json").unlink()
    with pytest.raises(ValueError, match="it lacks head.weight"):
        RWKV7.load("hub")


def test_json_that_notepad_saved_changes_nothing(weights):
    write_folder(in_flas_layout(dict(weights)), shards=2)
    for path in Path("hub").glob("*.json"):
        path.write_bytes((path.read_text() + "\n\n").replace("\n", "\r\n").encode("utf-8-sig"))
    assert_holds("hub", weights)


@pytest.mark.parametrize(
    ("name", "value"), [("hidden_act", "swish"), ("norm_eps", 1e-6), ("model_type", "gla"), ("attn", {"layers": [1]})]
)
@pytest.mark.parametrize("path", ["hub", "hub/model.safetensors"])
def test_a_setting_that_changes_the_arithmetic_is_refused(weights, name, value, path):
    write_folder(in_flas_layout(dict(weights)), **{name: value})
    with pytest.raises(ValueError, match=f"its config.json has {name} = "):
        RWKV7.load(path)


SHARD, INDEX = "1-model.safetensors", "model.safetensors.index.json"


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (SHARD, None, f"names the shard {SHARD}, which is not beside it"),
        (SHARD, lambda data: data[:-1], f"{SHARD} is truncated or damaged"),
        (SHARD, lambda data: data[:100], f"{SHARD} is truncated or damaged"),
        (SHARD, lambda data: data + b"more", f"{SHARD} is truncated or damaged"),
        (SHARD, lambda data: data.replace(b"[64]", b"[99]"), f"{SHARD} is truncated or damaged"),
        (SHARD, lambda data: data.replace(b'"BF16"', b'"I16" '), "int16"),
        (SHARD, lambda data: b"version https://git-lfs.github.com/spec/v1\n", f"{SHARD} is a Git LFS pointer"),
        (INDEX, None, "hub is a folder with none of model.safetensors, "),
        (INDEX, lambda data: data.replace(b'"1-', b'"0-'), "0-model.safetensors lacks .*, which"),
        (INDEX, lambda data: data.replace(b'"1-', b'"../hub/1-'), "which is not beside it"),
        (INDEX, lambda data: b"version https://git-lfs.github.com/spec/v1\n", f"{INDEX} is a Git LFS pointer"),
        (INDEX, lambda data: b"{}", "has no weight_map"),
        ("config.json", lambda data: data.replace(b"null,", b"null"), "config.json is not JSON in UTF-8: .* line 4"),
    ],
)
def test_a_damaged_folder_is_named(weights, name, change, message):
    write_folder(in_flas_layout(dict(weights)), shards=2)
    path = Path("hub", name)
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(ValueError, match=message):
        RWKV7.load("hub")


@pytest.mark.parametrize("name", [SHARD, INDEX, "config.json"])
def test_a_link_is_followed_or_named(weights, name):
    write_folder(in_flas_layout(dict(weights)), shards=2)
    Path("hub", name).rename("blob")
    Path("hub", name).symlink_to("../blob")
    assert_holds("hub", weights)
    Path("blob").unlink()
    with pytest.raises(FileNotFoundError, match=f"{name} is a link to ../blob, which is missing"):
        RWKV7.load("hub")


def test_a_name_that_ends_in_safetensors_gets_that_format(weights):
    write_folder(in_flas_layout(dict(weights)))
    model = RWKV7.load("hub")
    model.head.weight = model.emb.weight
    model.save("hub/model.safetensors")
    assert safetensors.torch.load_file("hub/model.safetensors")["emb.weight"].equal(weights["emb.weight"].float())
    assert_holds("hub", weights | {"head.weight": weights["emb.weight"]})


def test_one_shard_or_a_name_on_the_hub_is_explained(weights):
    write_safetensors(weights, "model-00001-of-00001.safetensors")
    assert_holds("model-00001-of-00001.safetensors", weights)
    write_safetensors({"emb.weight": weights["emb.weight"]}, "model-00001-of-00002.safetensors")
    with pytest.raises(ValueError, match="is one shard of a model; name its folder"):
        RWKV7.load("model-00001-of-00002.safetensors")
    with pytest.raises(FileNotFoundError, match="hf download owner/rwkv7-0.1B --local-dir"):
        RWKV7.load("owner/rwkv7-0.1B")
