"""A decoder fuses a model's step only if that skips nothing, and gives the model's own logits either way."""

import copy

import pytest
import torch
from torch import nn

from fla_book import RWKV7, lab
from fla_book.checks.rwkv7.language_model import random_model
from fla_book.ops.rwkv7.decoder import Decoder
from fla_book.ops.rwkv7.gemv import Map, by_gemv
from fla_book.runtime import recorded_launches


def with_a_bias(model):
    model.blocks[1].att.output = nn.Linear(16, 16, device=lab.DEVICE)


def with_another_norm(model):
    model.blocks[1].ln2 = nn.RMSNorm(16, device=lab.DEVICE)


def with_a_norm_without_weights(model):
    model.blocks[0].ln1 = nn.LayerNorm(16, elementwise_affine=False)


def with_other_groups(model):
    model.blocks[1].att.ln_x = nn.GroupNorm(1, 16, device=lab.DEVICE)


def with_patched_finish(model):
    model.blocks[0].att.finish = lambda parts, o, *others: o


def with_overridden_features(model):
    class Doubled(RWKV7):
        def features(self, *arguments):
            x, state = super().features(*arguments)
            return 2 * x, state

    model.__class__ = Doubled


def with_another_rank(model):
    att = model.blocks[1].att
    att.g1, att.g2 = nn.Parameter(att.g1[:, :3]), nn.Parameter(att.g2[None, :3])


def with_a_hook(model):
    model.blocks[1].att.register_forward_hook(lambda module, inputs, outputs: (2 * outputs[0], *outputs[1:]))


def with_transposed_weights(model):
    for weight in model.parameters():
        weight.data = weight.data.mT.contiguous().mT if weight.ndim == 2 else weight.data


def with_other_ends(model):
    model.head, model.ln_out = nn.Linear(16, 20, device=lab.DEVICE), nn.RMSNorm(16, device=lab.DEVICE)
    model.head = nn.Sequential(model.head, nn.LogSoftmax(2))


def with_other_epsilons(model):
    model.blocks[0].ln1.eps = model.blocks[1].ln2.eps = model.blocks[1].att.ln_x.eps = 0.5


NOT_FUSED = [
    with_another_rank,
    with_a_hook,
    with_a_bias,
    with_another_norm,
    with_a_norm_without_weights,
    with_other_groups,
    with_patched_finish,
    with_overridden_features,
]
FUSED = [with_transposed_weights, with_other_ends, with_other_epsilons]


@pytest.mark.parametrize("change", NOT_FUSED + FUSED)
def test_a_changed_model_decodes_as_it_reads(change):
    torch.manual_seed(0)
    model, tokens = random_model(20, 16, 2, 8, kind=RWKV7).requires_grad_(False), lab.labels(20, 1, 3)
    change(model)
    plain = copy.copy(model)
    plain.kernels = False
    with recorded_launches() as launches:
        logits = Decoder(model, plain(tokens[:, :2])[1], tokens.is_cuda)(tokens[:, 2:])
    lab.assert_close(logits, plain(tokens)[0][:, 2], tolerance=1e-4)
    assert any(each.kernel.__name__ == "step_heads_kernel" for each in launches) == (change in FUSED)


@pytest.mark.parametrize("B", [1, 3])
def test_decoding_under_autocast(B):
    torch.manual_seed(0)
    model, tokens = random_model(20, 16, 2, 8, kind=RWKV7).requires_grad_(False), lab.labels(20, B, 3)
    plain = copy.copy(model)
    plain.kernels = False
    with torch.autocast(lab.DEVICE.type, torch.bfloat16):
        logits = Decoder(model, plain(tokens[:, :2])[1], tokens.is_cuda)(tokens[:, 2:])
    lab.assert_close(logits, plain(tokens)[0][:, 2], dtype=torch.bfloat16, tolerance=0.04)


def test_without_a_graph_a_change_between_tokens_counts():
    model, tokens = random_model(20, 16, 1, 8, kind=RWKV7).requires_grad_(False), lab.labels(20, 1, 1)
    decoder = Decoder(model, model(tokens)[1], use_graph=False)
    decoder(tokens)
    model.blocks[0].ffn.value.forward = lambda z: z[..., :16]
    expected = model(tokens, decoder.state)[0][:, 0]
    lab.assert_close(decoder(tokens), expected)


def test_the_gemv_has_the_range_of_autocasts_dtype():
    x = torch.full((1, 4), 1000.0, dtype=torch.float16, device=lab.DEVICE)
    with torch.autocast(lab.DEVICE.type, torch.bfloat16):
        (y,) = by_gemv(Map(x, x))
    lab.assert_close(y, x.float() @ x.float().T, dtype=torch.bfloat16)


def test_generating_inside_a_transform():
    model = random_model(20, 16, 1, 8, kind=RWKV7).requires_grad_(False)
    written = model.generate([1], 1, temperature=0)
    weighted = torch.func.grad(lambda x: (x * model.generate([1], 1, temperature=0)).sum())
    assert torch.equal(weighted(torch.ones(2, device=lab.DEVICE)), written.float())
