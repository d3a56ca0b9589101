# Extracted from chapters/1_triton/01_start_here.py. Edit there, and run `fla-book extract`.
"""The squared ReLU."""

from torch import Tensor

from fla_book.runtime import Call, accumulator, cdiv, jit, operator, require_tensor
from fla_book.runtime.stand_ins import tl


def squared_relu_ref(x: Tensor) -> Tensor:
    """`squared_relu` in plain PyTorch."""
    return x.relu().square()


@jit
def squared_relu_kernel(
    x_ptr: tl.tensor, y_ptr: tl.tensor, size: tl.int64, BLOCK: tl.constexpr, ACC: tl.constexpr
) -> None:
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + i, mask=i < size).to(ACC)
    positive = tl.where(x < 0, 0, x)
    tl.store(y_ptr + i, positive * positive, mask=i < size)


@jit
def squared_relu_backward_kernel(
    x_ptr: tl.tensor, dy_ptr: tl.tensor, dx_ptr: tl.tensor, size: tl.int64, BLOCK: tl.constexpr, ACC: tl.constexpr
) -> None:
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + i, mask=i < size).to(ACC)
    dy = tl.load(dy_ptr + i, mask=i < size).to(ACC)
    tl.store(dx_ptr + i, tl.where(x <= 0, 0, 2 * x * dy), mask=i < size)


BLOCK = 2048


@operator
def squared_relu_forward(x: Tensor, block: int) -> Tensor:
    y = x.new_empty(x.shape)
    squared_relu_kernel[(cdiv(x.numel(), block),)](x.contiguous(), y, x.numel(), block, accumulator(x.dtype))
    return y


@operator
def squared_relu_backward(x: Tensor, dy: Tensor, block: int) -> Tensor:
    dx = x.new_empty(x.shape)
    grid = (cdiv(x.numel(), block),)
    squared_relu_backward_kernel[grid](x.contiguous(), dy.contiguous(), dx, x.numel(), block, accumulator(x.dtype))
    return dx


@squared_relu_forward.backward(saving=["x"])
def squared_relu_gradients(call: Call, dy: Tensor) -> dict[str, Tensor]:
    return {"x": squared_relu_backward(call.x, dy, call.block)}


def squared_relu(x: Tensor) -> Tensor:
    """`max(x, 0)²` for each element, in one pass over memory.

    Args:
        x: A floating tensor of any shape.

    Returns:
        A tensor with the shape and dtype of `x`.
    """
    require_tensor("x", x)
    return squared_relu_forward(x, BLOCK)
