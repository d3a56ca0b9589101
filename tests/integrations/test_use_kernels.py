"""What `use_kernels` changes, what it leaves alone, and what it refuses."""

import copy
import functools
import importlib.metadata
import inspect
import pickle
import subprocess
import sys

import pytest
import torch
from hybrids import COMMON, assert_agree, assert_train_alike, build, kernels_of, pair, tokens, transformers

from fla_book import use_kernels
from fla_book.lab import DEVICE, bounds_of
from fla_book.runtime import recorded_launches


def launched_by(model, **batch):
    with recorded_launches() as launches:
        model(tokens(1, 6), **batch)
    return kernels_of(launches)


def patched(model):
    return [name for name, each in model.named_modules() if "forward" in vars(each)]


def doubling(module):
    forward = module.forward
    module.forward = lambda *args, **kwargs: 2 * forward(*args, **kwargs)


def test_importing_the_package_does_not_import_transformers():
    code = "import sys, fla_book; fla_book.use_kernels; sys.exit('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_account():
    assert str(use_kernels(build("qwen3_5"), fused_loss=True)).splitlines() == [
        "Replaced the convolution, in model.layers.0.linear_attn.",
        "Replaced the gated delta rule, in model.layers.0.linear_attn.",
        "Replaced the gated norm, in model.layers.0.linear_attn.norm.",
        "Replaced the loss, in the model.",
        "Packed input is kept apart.",
    ]
    assert str(use_kernels(build("mamba"))).splitlines() == [
        "Replaced the convolution, in backbone.layers.0.mixer and 1 more.",
        "Left Mamba's scan, in backbone.layers.0.mixer and 1 more.",
        "Packed input raises, since it could leak through Mamba's scan.",
    ]


@pytest.mark.parametrize("name", ["qwen3_5", "lfm2"])
def test_only_that_model_changes(name):
    model, other = build(name), build(name)
    places = [sys.modules[type(model).__module__], *map(type, model.modules())]
    before, signature = [dict(vars(each)) for each in places], inspect.signature(model.forward)
    use_kernels(model, fused_loss=True)
    assert [dict(vars(each)) for each in places] == before
    assert inspect.signature(model.forward) == signature
    assert launched_by(model)
    assert not launched_by(other)


def test_it_saves_the_same_files(tmp_path):
    saved = []
    for index, model in enumerate(pair("qwen3_5", fused_loss=True)):
        model.save_pretrained(folder := tmp_path / str(index))
        saved.append({each.name: each.read_bytes() for each in folder.iterdir()})
    assert "model.safetensors" in saved[0]
    assert saved[0] == saved[1]


def through_pickle(model):
    return pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize("name", ["qwen3_5", "lfm2"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_pickle])
def test_a_copy_has_the_kernels_and_its_own_weights(name, duplicate):
    (swapped, plain), x = pair(name, fused_loss=True), tokens(1, 6)
    twin = duplicate(swapped)
    for weight in swapped.parameters():
        weight.detach().fill_(torch.nan)
    assert {"causal_conv_kernel", "log_sum_exp_kernel"} <= launched_by(twin, labels=x)
    assert_train_alike(twin, plain, input_ids=x, labels=x)


def test_a_second_call_takes_the_place_of_the_first():
    model, x = build("qwen3_5"), tokens(1, 6)
    first = use_kernels(model, fused_loss=True)
    assert use_kernels(model, fused_loss=True) == first
    assert model(x, labels=x).logits is None
    use_kernels(model)
    assert_agree(model(x, labels=x).logits, build("qwen3_5")(x).logits)


@pytest.mark.parametrize("kind", ["Qwen3_5TextModel", "Qwen3_5TextForSequenceClassification"])
def test_a_model_with_no_head_for_tokens(kind):
    model = build("qwen3_5", kind)
    with pytest.raises(ValueError, match="with an lm_head"):
        use_kernels(model, fused_loss=True)
    assert patched(model) == []
    expected = model(tokens(1, 6))[0]
    use_kernels(model)
    assert launched_by(model)
    assert_agree(model(tokens(1, 6))[0], expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**COMMON)), "nothing to replace"),
        (lambda: torch.nn.Conv1d(4, 4, 3, groups=4), "nothing to replace"),
        (lambda: build("lfm2", conv_L_cache=9), "convolution is wider than 8"),
        (lambda: build("qwen3_5", linear_key_head_dim=272), "keys are wider than 256"),
        (lambda: build("kimi_linear", linear_head_dim=272), "keys are wider than 256"),
    ],
)
def test_a_model_with_nothing_to_replace(make, message):
    with pytest.raises(ValueError, match=message):
        use_kernels(model := make(), fused_loss=True)
    assert patched(model) == []


def test_wrong_arguments():
    with pytest.raises(TypeError, match="model is a str"):
        use_kernels("Qwen/Qwen3.5-0.8B")
    with pytest.raises(TypeError, match="fused_loss"):
        use_kernels(build("lfm2"), fused_loss="no")


@pytest.mark.parametrize("version", ["4.57.1", "5.9.0.dev0", "5.16.2", None])
def test_a_transformers_that_is_old_or_missing(monkeypatch, version):
    def installed(name):
        if version is None:
            raise importlib.metadata.PackageNotFoundError(name)
        return version

    model = build("lfm2")
    monkeypatch.setattr(importlib.metadata, "version", installed)
    with pytest.raises(ImportError, match="transformers 5.17 or later"):
        use_kernels(model)
    assert patched(model) == []


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_next", "olmo_hybrid", "lfm2"])
def test_every_hook_that_the_plain_model_calls_is_called_with_the_same_values(name):
    seen = []
    for model in pair(name, fused_loss=True):
        seen.append(calls := [])
        for path, module in model.named_modules():
            module.register_forward_hook(lambda _, args, output, path=path, calls=calls: calls.append((path, output)))
        model(tokens(1, 6), labels=tokens(1, 6))
    assert [path for path, _ in seen[0]] == [path for path, _ in seen[1]]
    for (path, ours), (_, theirs) in zip(*seen, strict=True):
        if torch.is_tensor(theirs):
            assert_agree(ours, theirs, path)


@pytest.mark.parametrize("path", ["lm_head", "model.layers.0.linear_attn.norm", "model.layers.0.linear_attn.in_proj_a"])
@pytest.mark.parametrize("is_first", [True, False])
def test_a_patch_takes_effect(path, is_first):
    swapped, plain, x = build("qwen3_5"), build("qwen3_5"), tokens(1, 6)
    doubling(plain.get_submodule(path))
    steps = [lambda: doubling(swapped.get_submodule(path)), lambda: use_kernels(swapped, fused_loss=True)]
    for each in steps if is_first else reversed(steps):
        each()
    assert_train_alike(swapped, plain, input_ids=x, labels=x)


def test_a_patched_layer_is_left_and_then_packing_raises():
    swapped, plain = (build("lfm2", num_hidden_layers=3, layer_types=["conv", "conv", "full_attention"]) for _ in "ab")
    for model in (swapped, plain):
        doubling(model.model.layers[0].conv)
    assert use_kernels(swapped).left == {"a layer whose forward is patched": ["model.layers.0.conv"]}
    assert_agree(swapped(tokens(1, 6)).logits, plain(tokens(1, 6)).logits)
    with pytest.raises(ValueError, match="could leak"):
        swapped(tokens(1, 6), cu_seq_lens_q=bounds_of([2, 4]))


def test_a_patched_class_is_not_bypassed(monkeypatch):
    model = build("qwen3_5")
    kind = type(model.model.layers[0].linear_attn)
    stock = kind.forward
    monkeypatch.setattr(kind, "forward", functools.wraps(stock)(lambda *args, **kwargs: 2 * stock(*args, **kwargs)))
    with pytest.raises(ValueError, match="forward is patched"):
        use_kernels(model)


@pytest.mark.parametrize(
    ("name", "path"), [("qwen3_5", "linear_attn"), ("qwen3_5", "linear_attn.norm"), ("lfm2", "conv")]
)
def test_a_class_that_is_patched_later_is_not_bypassed(monkeypatch, name, path):
    (swapped, plain), x = pair(name), tokens(1, 6)
    kind = type(swapped.model.layers[0].get_submodule(path))
    stock = kind.forward
    monkeypatch.setattr(kind, "forward", lambda *args, **kwargs: 2 * stock(*args, **kwargs))
    for model in (swapped, copy.deepcopy(swapped)):
        assert_agree(model(x).logits, plain(x).logits)


@pytest.mark.parametrize("change", ["instance", "class", "new layer"])
def test_packing_raises_once_a_layer_has_lost_the_kernels(monkeypatch, change):
    swapped, plain = pair("lfm2")
    layer = swapped.model.layers[0].conv
    stock = type(layer).forward
    if change == "instance":
        layer.forward = functools.partial(stock, layer)
    elif change == "class":
        monkeypatch.setattr(type(layer), "forward", lambda *args, **kwargs: stock(*args, **kwargs))
    else:
        swapped.model.layers[0] = plain.model.layers[0]
    with pytest.raises(ValueError, match="patched or added after use_kernels"):
        swapped(tokens(1, 6), cu_seq_lens_q=bounds_of([2, 4]))


def test_data_parallel_is_refused():
    swapped, plain = pair("lfm2")
    with pytest.raises(RuntimeError, match="a process for each GPU"):
        [each._replicate_for_data_parallel() for each in swapped.modules()]  # as `replicate` does, given two GPUs
    assert plain._replicate_for_data_parallel()._is_replica


def test_a_patched_model_keeps_its_patch_and_refuses_the_fused_loss():
    model, calls = build("qwen3_5"), []
    for each in (model, model.model):
        each.forward = functools.partial(lambda f, *args, **kwargs: calls.append(f) or f(*args, **kwargs), each.forward)
    with pytest.raises(ValueError, match="would skip a patch"):
        use_kernels(model, fused_loss=True)
    assert patched(model) == ["", "model"]
    use_kernels(model)
    assert launched_by(model)
    assert len(calls) == 2


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_items_in_batch": 20},
        {"num_items_in_batch": torch.tensor(20)},
        {"ignore_index": 9},
        {"logits_to_keep": 4},
    ],
    ids=str,
)
def test_the_fused_loss_forms_no_logits(monkeypatch, options):
    swapped, plain = pair("lfm2", fused_loss=True)
    labels = tokens(2, 6).index_fill(1, torch.tensor([3], device=DEVICE), options.get("ignore_index", -100))
    if "logits_to_keep" in options:
        options = options | {"shift_labels": labels[:, -4:].contiguous()}
    assert_train_alike(swapped, plain, input_ids=tokens(2, 6), labels=labels, **options)
    linear = torch.nn.functional.linear
    monkeypatch.setattr(
        torch.nn.functional, "linear", lambda x, w, b: None if w is swapped.lm_head.weight else linear(x, w, b)
    )
    output = swapped(tokens(2, 6), labels=labels, **options)
    assert output.logits is None
    loss, logits, cache = swapped(tokens(2, 6), labels=labels, return_dict=False, **options)
    assert (loss, logits, type(cache)) == (output.loss, None, transformers.DynamicCache)


@pytest.mark.parametrize(
    ("name", "kind", "changes"),
    [
        ("qwen3_5_moe", None, {"output_router_logits": True, "router_aux_loss_coef": 0.5}),
        ("qwen3_5", "Qwen3_5ForConditionalGeneration", {}),
        ("inkling", None, {"vocab_size": 56}),  # of which it drops the last six
        ("bamba", None, {"z_loss_coefficient": 0.1}),
    ],
)
def test_the_fused_loss_keeps_what_the_model_adds(name, kind, changes):
    assert_train_alike(*pair(name, kind, fused_loss=True, **changes), input_ids=tokens(1, 6), labels=tokens(1, 6))


def test_a_loss_function_of_the_users_is_kept():
    swapped, plain = pair("lfm2", fused_loss=True)
    swapped.loss_function = plain.loss_function = lambda logits, **others: logits.square().mean()
    assert_train_alike(swapped, plain, input_ids=tokens(1, 6), labels=tokens(1, 6))
    assert list(use_kernels(swapped, fused_loss=True).left) == [
        "the loss, as long as the model has a loss function of its own"
    ]
