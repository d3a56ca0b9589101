"""Whether calling a module does anything but its usual arithmetic.

A fused kernel reads a module's weights without calling it, and a CUDA graph replays its kernels without running its
Python. Both would skip a hook, a patch or an adapter, so both ask here first.
"""

from types import NoneType

from torch import Tensor, nn
from torch.nn.modules import module as every_module
from torch.utils.hooks import RemovableHandle

from fla_book.runtime.torch_private import FakeTensor


def is_stock_function(function: object) -> bool:
    """Whether PyTorch or this package defined it. Its globals say so, since a wrapper copies its `__module__`."""
    return getattr(function, "__globals__", {}).get("__name__", "").startswith(("torch.nn.modules.", "fla_book.ops."))


_STOCK_FORWARDS: dict[type[nn.Module], object] = {
    kind: kind.forward if is_stock_function(kind.forward) else None
    for kind in (nn.Embedding, nn.GroupNorm, nn.LayerNorm, nn.Linear)
}
# Any other type of weight, such as a quantised one, brings its own arithmetic.
_PLAIN_WEIGHTS = (nn.Parameter, NoneType, Tensor, FakeTensor)


def is_intercepted(module: nn.Module) -> bool:
    """Whether a hook or a patch stands between a call of this module and its class's `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
        or "forward" in module.__dict__
        or type(module).__call__ is not nn.Module.__call__
    )


def has_plain_weights(module: nn.Module) -> bool:
    return all(type(weight) in _PLAIN_WEIGHTS for weight in module._parameters.values())


def is_plain_module(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether a call would do just what PyTorch's `kind` does, so that a kernel may take its weights instead."""
    return type(module).forward is _STOCK_FORWARDS[kind] and not is_intercepted(module) and has_plain_weights(module)


def runs_only_stock_code(model: nn.Module) -> bool:
    """Whether every module in it is PyTorch's or this package's, with no hook or patch."""
    return all(is_stock_function(type(each).forward) and not is_intercepted(each) for each in model.modules())


def hooks_ever_registered() -> int:
    """A count that rises with each new hook in the process. It is far quicker to read than a model's modules."""
    return RemovableHandle.next_id
