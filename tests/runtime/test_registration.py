"""What `operator` does for every operator."""

import weakref

import pytest
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import fla_book
from fla_book.ops.layers import squared_relu as relu
from fla_book.runtime import operator


def test_a_notebooks_operator_does_not_replace_the_packages():
    @operator
    def squared_relu_forward(x: Tensor, block: int) -> Tensor:
        return -x

    x = torch.full((2,), 3.0)
    assert squared_relu_forward.registered(x, 4).tolist() == [-3, -3]
    assert relu.squared_relu_forward.registered(x, 4).tolist() == [9, 9]


def test_a_dispatch_mode_sees_one_step():
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func.name())
            return func(*args, **kwargs)

    x = torch.ones(2)
    with Watch():
        fla_book.squared_relu(x)
    assert seen == ["fla_book_ops_layers_squared_relu::squared_relu_forward"]


def test_only_the_saved_tensors_are_kept():
    x = torch.ones(1, 4, 2, requires_grad=True) + 1
    alive = weakref.ref(x.untyped_storage())
    y = fla_book.chunk_global_cumsum(x)
    del x
    assert alive() is None
    y.sum().backward()


def test_bounds_changed_before_the_backward_pass_are_noticed():
    cu_seqlens = torch.tensor([0, 1, 4])
    y = fla_book.chunk_global_cumsum(torch.ones(1, 4, 2, requires_grad=True), cu_seqlens=cu_seqlens)
    cu_seqlens[1] = 2
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_tangent_is_refused_not_dropped():
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward"):
        fla_book.squared_relu(forward_ad.make_dual(torch.ones(2), torch.ones(2)))


@pytest.mark.parametrize(
    "transform",
    [torch.func.jacfwd, torch.func.hessian, lambda f: torch.func.jacrev(torch.func.jacrev(f))],
    ids=["jacfwd", "hessian", "jacrev twice"],
)
def test_transforms_that_would_give_zero_are_refused(transform):
    with pytest.raises(RuntimeError, match="forward|second derivative|jvp"):
        transform(lambda x: x + fla_book.squared_relu(x))(torch.ones(2))


def test_batched_jacobians():
    x, expected = torch.tensor([3.0, -1]), [[6, 0], [0, 0]]
    assert torch.autograd.functional.jacobian(fla_book.squared_relu, x, vectorize=True).tolist() == expected
    assert torch.func.jacrev(fla_book.squared_relu)(x).tolist() == expected
    per_sample = torch.func.vmap(torch.func.grad(lambda x: fla_book.squared_relu(x).sum()))
    assert per_sample(torch.stack([x, -x])).tolist() == [[6, 0], [0, 2]]


def test_a_lazily_negated_view():
    assert fla_book.squared_relu(torch.tensor([1 + 2j]).conj().imag).item() == 0


def test_keywords_and_a_missing_backward():
    @operator
    def scaled(x: Tensor, factor: float) -> Tensor:
        return factor * x

    y = scaled(factor=2.0, x=torch.ones(1, requires_grad=True))
    assert y.item() == 2
    with pytest.raises(RuntimeError, match="scaled has no backward"):
        y.backward()
    with pytest.raises(ValueError, match=r"saving names \['y'\]"):
        scaled.backward(saving=["y"])
