"""What the fused norm promises beyond the common contract."""

import copy
import weakref

import pytest
import torch
from torch import nn

import fla_book
from fla_book.lab import DEVICE, assert_close, randn
from fla_book.runtime import recorded_launches


@pytest.mark.parametrize(
    ("ours", "theirs"), [(fla_book.DropoutAddLayerNorm, nn.LayerNorm), (fla_book.DropoutAddRMSNorm, nn.RMSNorm)]
)
def test_a_module_in_eval_mode_is_torchs_norm_of_the_sum(ours, theirs):
    ours, theirs = ours(24, prenorm=True, p=0.5, eps=0.1, device=DEVICE), theirs(24, eps=0.1, device=DEVICE)
    x0, x1 = randn(2, 3, 24), randn(2, 3, 24)
    assert_close(ours.eval()(x0)[0], theirs(x0))
    for parameter in theirs.parameters():
        nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    y, r = copy.deepcopy(ours)(x0, x1)
    assert_close(y, theirs(x0 + x1))
    assert_close(r, x0 + x1)
    assert (ours.train()(x0)[1] == 0).any()


def test_eps_and_epsilon_are_one():
    norm = fla_book.DropoutAddLayerNorm(4, eps=0.5)
    assert norm.epsilon == 0.5
    norm.epsilon = 0.25
    assert norm.eps == 0.25


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x0": torch.zeros(1, 16385)}, "x0 has 16385 features; expected at most 16384"),
        ({"x0": torch.zeros(())}, r"x0 has shape \[\]; expected \[..., D\]"),
        ({"x1": torch.zeros(1, 4)}, r"x1 has shape \[1, 4\]; expected \[3, 4\]"),
        ({"weight": torch.zeros(5)}, r"weight has shape \[5\]; expected \[4\]"),
        ({"rowscale": torch.zeros(3, 1)}, r"rowscale has shape \[3, 1\]; expected \[3\]"),
        ({"dropout_p": 1.5}, "dropout_p is 1.5; expected at most 1"),
        ({"epsilon": float("nan")}, "epsilon is nan; expected a finite number"),
    ],
)
def test_messages(change, message):
    arguments = {"x0": torch.zeros(3, 4), "x1": None, "weight": torch.ones(4), "bias": None}
    with pytest.raises(ValueError, match=message):
        fla_book.dropout_add_layer_norm(**arguments | {"dropout_p": 0.1, "epsilon": 1e-5} | change)


def test_a_constant_row_gives_the_bias():
    for D in (1, 4):
        bias = randn(D)
        y = fla_book.dropout_add_layer_norm(torch.full((2, D), 3.0, device=DEVICE), None, randn(D), bias, 0.0, 1e-5)
        assert torch.equal(y, bias.expand(2, D))


@pytest.mark.parametrize("D", [2, 3, 8, 16])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_narrow_rows_gradient_is_exact_for_what_was_held(D, dtype):
    torch.manual_seed(0)
    x0, x1, dy = (randn(520, D, dtype=dtype) for _ in range(3))
    w = randn(D, dtype=dtype)
    y, stored = fla_book.dropout_add_layer_norm(x0.requires_grad_(), x1, w, None, 0.0, 0.01, prenorm=True)

    variance, mean = torch.var_mean(x0.double() + x1, -1, correction=0, keepdim=True)
    s, dn = (variance + 0.01).rsqrt(), w.double() * dy
    n = (s * (x0.double() + x1 - mean)).half().double() if dtype == torch.float16 else s * (stored - mean)
    expected = s * (dn - dn.mean(-1, keepdim=True) - n * (n * dn).mean(-1, keepdim=True))
    assert_close(torch.autograd.grad(y, x0, dy)[0], expected, dtype=dtype)


def test_statistics_come_before_the_residual_is_rounded():
    x0, x1 = randn(2, 64, dtype=torch.bfloat16), torch.full((2, 64), 512, dtype=torch.bfloat16, device=DEVICE)
    y = fla_book.dropout_add_layer_norm(x0, x1, torch.ones(64, device=DEVICE), None, 0.0, 1e-5)
    assert_close(y, nn.functional.layer_norm(x0.double(), (64,)), dtype=torch.bfloat16)


def test_the_backward_keeps_only_the_residual():
    inputs = [randn(3, 8).requires_grad_() + 1 for _ in range(2)]
    alive = [weakref.ref(each.untyped_storage()) for each in inputs]
    y = fla_book.DropoutAddLayerNorm(8, p=0.5, device=DEVICE)(*inputs)
    del inputs
    assert [each() for each in alive] == [None, None]
    assert [each.shape for each in y.grad_fn.saved_tensors if each is not None].count(y.shape) == 1


def test_a_frozen_weight_needs_no_second_stage():
    y = fla_book.DropoutAddLayerNorm(8, device=DEVICE).requires_grad_(False)(randn(3, 8).requires_grad_())
    with recorded_launches() as launches:
        y.backward(torch.ones_like(y))
    assert [each.kernel.__name__ for each in launches if 0 not in each.grid] == ["add_norm_backward_kernel"]


def test_two_leaves_do_not_share_their_gradient():
    x0, x1 = randn(3, 8).requires_grad_(), randn(3, 8).requires_grad_()
    fla_book.DropoutAddRMSNorm(8, device=DEVICE)(x0, x1).backward(randn(3, 8))
    x0.grad.zero_()
    assert x1.grad.all()


def test_gradients_flow_under_vmap():
    norm, x0, x1 = fla_book.DropoutAddLayerNorm(8, device=DEVICE).requires_grad_(False), randn(2, 3, 8), randn(2, 3, 8)
    dy = randn(2, 3, 8)
    x0.requires_grad_()
    assert_close(*(torch.autograd.grad(each(x0, x1), x0, dy)[0] for each in (torch.vmap(norm), norm)))


@pytest.mark.gpu
def test_each_replay_of_a_graph_drops_other_elements():
    norm, x = fla_book.DropoutAddRMSNorm(256, prenorm=True, p=0.5, device=DEVICE), randn(8, 256)
    norm(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        _, r = norm(x)
    graph.replay()
    first = r == 0
    graph.replay()
    assert 0.4 < (first != (r == 0)).float().mean() < 0.6


def test_a_gradient_that_an_export_left_out_is_refused():
    x0, x1 = randn(3, 8), randn(3, 8)
    with torch.no_grad():
        exported = torch.export.export(fla_book.DropoutAddLayerNorm(8, device=DEVICE), (x0, x1))
    with pytest.raises(RuntimeError, match="exported without this gradient"):
        exported.module()(x0.requires_grad_(), x1).sum().backward()


def test_a_rate_in_the_place_of_prenorm_is_refused():
    with pytest.raises(TypeError, match="prenorm is 0.1"):
        fla_book.DropoutAddLayerNorm(8, 0.1)


def test_no_features():
    rowscale, empty = randn(3).requires_grad_(), randn(0)
    y = fla_book.dropout_add_layer_norm(randn(3, 0), None, empty, None, 0.0, 1e-5, rowscale, layerscale=empty)
    assert torch.autograd.grad(y.sum(), rowscale)[0].tolist() == [0, 0, 0]
