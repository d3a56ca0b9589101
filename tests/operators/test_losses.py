"""What the two losses promise beyond the common contract."""

import contextlib
from unittest import mock

import pytest
import torch
from torch import nn

import fla_book
from fla_book.checks.losses.cross_entropy import EVERY_OPTION
from fla_book.checks.losses.linear_cross_entropy import head_inputs
from fla_book.lab import DEVICE, assert_close, assert_matches_reference, evaluate, labels, randn
from fla_book.ops.losses import linear_cross_entropy as head
from fla_book.runtime import contents

REDUCTIONS = ["mean", "sum", "none"]


@pytest.fixture(params=["cross_entropy", "linear_cross_entropy"])
def loss_of(request):
    """A function of `[..., 8]` floats and labels, over 8 classes."""
    if request.param == "cross_entropy":
        return fla_book.cross_entropy
    return lambda x, target, **options: fla_book.linear_cross_entropy(x, target, torch.eye(8).to(x), **options)


@pytest.mark.parametrize("label", [99, 8, -1, 2**32 + 1, -(2**63)])
def test_a_label_out_of_range_raises_on_a_cpu(loss_of, label):
    with pytest.raises(ValueError, match=f"target holds {label}; expected labels from 0 to 7"):
        loss_of(torch.zeros(2, 8), torch.tensor([1, label]))


@pytest.mark.parametrize("label", [99, 8, -1, 2**32 + 1, -(2**63)])
def test_an_unchecked_label_out_of_range_gives_nan(loss_of, label):
    x, target = randn(2, 8).requires_grad_(), torch.tensor([1, label], device=DEVICE)
    with mock.patch.object(contents, "may_read", return_value=False) if x.is_cpu else contextlib.nullcontext():
        losses = loss_of(x, target, reduction="none")
        (dx,) = torch.autograd.grad(losses.sum(), x)
    assert losses.isnan().tolist() == dx.isnan().all(1).tolist() == [False, True]


def test_the_debug_switch_finds_a_bad_label(loss_of):
    with mock.patch.object(contents, "_debugging", True), pytest.raises(ValueError, match="target holds 99"):
        loss_of(randn(1, 8), torch.tensor([99], device=DEVICE))


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("ignored", [-100, 0])
def test_all_labels_ignored(loss_of, reduction, ignored):
    x, target = randn(3, 8).requires_grad_(), torch.full((3,), ignored, device=DEVICE)
    loss = loss_of(x, target, reduction=reduction, ignore_index=ignored, **EVERY_OPTION)
    assert not loss.any()
    assert not torch.autograd.grad(loss.sum(), x)[0].any()


def test_an_ignored_row_may_hold_anything():
    x, target = randn(2, 8), torch.tensor([-100, 3], device=DEVICE)
    x[0] = torch.nan
    results = evaluate(fla_book.cross_entropy, {"input": x, "target": target, **EVERY_OPTION}, [randn()])
    assert all(each.isfinite().all() for each in results.values())


@pytest.mark.parametrize("offset", [1e4, torch.finfo(torch.float32).min])
def test_logits_far_from_zero(offset):
    arguments = {"input": offset + randn(3, 40), "target": labels(40, 3), "reduction": "none"}
    assert_matches_reference(fla_book.cross_entropy, fla_book.cross_entropy_ref, **arguments)


def test_either_side_may_be_flattened(loss_of):
    x, target = randn(2, 3, 8), labels(8, 2, 3)
    assert loss_of(x, target) == loss_of(x, target.flatten()) == loss_of(x.flatten(0, 1), target)
    with pytest.raises(ValueError, match=r"target has shape \[3, 2\]; expected \[2, 3\]"):
        loss_of(x, target.T)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_the_modules_pass_on_every_option(reduction):
    options, inputs = EVERY_OPTION | {"ignore_index": 2, "reduction": reduction}, head_inputs(9, 4, 5, ignored=0)
    inputs["target"][0] = 2
    expected, logits = fla_book.linear_cross_entropy_ref(**inputs, **options), inputs["x"] @ inputs["weight"].T
    assert_close(fla_book.FusedLinearCrossEntropyLoss(**options, num_chunks=2)(**inputs), expected)
    loss, z_loss = fla_book.FusedCrossEntropyLoss(**options, return_z_loss=True)(logits, inputs["target"])
    assert_close(loss, expected)
    assert_close(loss - z_loss, fla_book.linear_cross_entropy_ref(**inputs, **options | {"lse_square_scale": 0}))


@pytest.mark.parametrize("module", [fla_book.FusedCrossEntropyLoss, fla_book.FusedLinearCrossEntropyLoss])
@pytest.mark.parametrize("option", [{"reduction": "max"}, {"label_smoothing": 2}, {"logit_softcapping": 0}])
def test_a_module_refuses_a_bad_option_at_once(module, option):
    with pytest.raises(ValueError, match=f"^{next(iter(option))} is"):
        module(**option)


def test_inplace_backward_reuses_the_logits():
    z, target = randn(3, 8).requires_grad_(), labels(8, 3)
    logits = 2 * z
    loss = fla_book.cross_entropy(logits, target, inplace_backward=True)
    (dx,) = torch.autograd.grad(loss, logits, retain_graph=True)
    assert dx.data_ptr() == logits.data_ptr()
    assert_close(2 * dx, torch.autograd.grad(fla_book.cross_entropy_ref(2 * z, target), z)[0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_logits_that_another_backward_needs():
    z, target = randn(3, 8).requires_grad_(), labels(8, 3)
    losses = [each(z.softmax(1), target) for each in (fla_book.cross_entropy, fla_book.cross_entropy_ref)]
    assert_close(*(torch.autograd.grad(each, z)[0] for each in losses))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        fla_book.cross_entropy(z.softmax(1), target, inplace_backward=True).backward()


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_a_tied_weight(reduction):
    def tied(loss):
        return lambda weight: loss(weight[tokens].tanh(), target, weight, reduction=reduction, num_chunks=2)

    tokens, target = labels(12, 7), labels(12, 7, ignored=0.3)
    pair = tied(fla_book.linear_cross_entropy), tied(fla_book.linear_cross_entropy_ref)
    assert_matches_reference(*pair, weight=randn(12, 5))


@pytest.mark.parametrize(
    ("trained", "grad_mode", "reduction", "matmuls"),
    [
        ("x weight", True, "mean", 3),
        ("x", True, "mean", 2),
        ("weight", True, "sum", 2),
        ("x weight", False, "mean", 1),
        ("x weight", True, "none", 4),
        ("x", True, "none", 3),
    ],
)
def test_only_the_needed_matmuls_are_made(trained, grad_mode, reduction, matmuls):
    inputs = head_inputs(5, 4, 9)
    expected = fla_book.linear_cross_entropy_ref(**inputs, reduction=reduction)
    for name in trained.split():
        inputs[name].requires_grad_()
    with mock.patch.object(head, "multiply", wraps=head.multiply) as spy, torch.set_grad_enabled(grad_mode):
        loss = fla_book.linear_cross_entropy(**inputs, reduction=reduction)
        if grad_mode:
            loss.sum().backward()
    assert spy.call_count == matmuls
    assert_close(loss, expected)


def test_autocast_joins_dtypes():
    inputs = head_inputs(6, 16, 40)
    inputs["x"] = inputs["x"].bfloat16()
    with pytest.raises(TypeError, match="weight has dtype torch.float32; expected x's torch.bfloat16"):
        fla_book.linear_cross_entropy(**inputs)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        pair = fla_book.linear_cross_entropy, fla_book.linear_cross_entropy_ref
        assert_matches_reference(*pair, roundings=2, **inputs)


def test_many_chunks_do_not_round_the_weight_gradient_again():
    inputs = head_inputs(1, 8, 16, torch.bfloat16, ignored=0)
    one = evaluate(fla_book.linear_cross_entropy, inputs | {"reduction": "sum"}, [randn().fill_(24)])
    inputs |= {"x": inputs["x"].repeat(24, 1), "target": inputs["target"].repeat(24), "num_chunks": 24}
    many = evaluate(fla_book.linear_cross_entropy, inputs | {"reduction": "sum"}, [randn().fill_(1)])
    assert torch.equal(many["gradient of weight"], one["gradient of weight"])


def test_it_is_torchs_loss_by_default():
    x, target = randn(9, 20), labels(20, 9, ignored=0.3)
    assert_close(fla_book.FusedCrossEntropyLoss()(x, target), nn.CrossEntropyLoss()(x, target))


def test_inplace_backward_under_checkpointing():
    def loss(input):
        return fla_book.cross_entropy(input.tanh(), target, inplace_backward=True)

    target = labels(8, 3)
    pair = (
        lambda input: torch.utils.checkpoint.checkpoint(loss, input, use_reentrant=False),
        lambda input: fla_book.cross_entropy_ref(input.tanh(), target),
    )
    assert_matches_reference(*pair, input=randn(3, 8))


def test_float16_with_a_large_z_loss():
    x, weight = randn(1, 1).fill_(1).half(), torch.tensor([[40.0], [0]], device=DEVICE).half()
    arguments = {"x": x, "target": labels(1, 1), "weight": weight, "lse_square_scale": 1.0}
    dw = evaluate(fla_book.linear_cross_entropy, arguments, [randn().fill_(1 / 16)])["gradient of weight"]
    assert dw.flatten().tolist() == [5, 0]


def test_a_gradient_that_an_export_left_out_is_refused():
    x, target, weight = head_inputs(3, 4, 5).values()
    exported = torch.export.export(fla_book.FusedLinearCrossEntropyLoss(), (x, target, weight.requires_grad_()))
    with pytest.raises(RuntimeError, match="exported without this gradient"):
        exported.module()(x.requires_grad_(), target, weight).backward()
