"""Questions about how PyTorch is running a call: plainly, under a tracer, or under a `torch.func` transform."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fla_book.runtime.torch_private import count_dispatch_modes, has_saved_tensors_hooks, is_transformed

PLAIN_TYPES = Tensor, torch.nn.Parameter


def is_observed() -> bool:
    """Whether a tracer or a dispatch mode needs to see each operator as one step."""
    return bool(torch.compiler.is_compiling() or count_dispatch_modes() or torch.jit.is_tracing())


def are_plain(tensors: Iterable[Tensor]) -> bool:
    """Whether memory simply holds their values, so that a kernel can read them with no help from the dispatcher."""
    try:
        for tensor in tensors:
            if type(tensor) not in PLAIN_TYPES or tensor.is_neg():
                return False
            tensor.data_ptr()
    except RuntimeError:  # it has no storage, like a gradient under `is_grads_batched`
        return False
    return True


def is_eager(*tensors: Tensor) -> bool:
    """Whether a kernel may be launched on these tensors directly, outside any `operator`."""
    return not (is_observed() or is_transformed()) and are_plain(tensors)


def hides_overwriting() -> bool:
    """Whether hooks may take the tensors saved now, as checkpointing's do. Autograd cannot see those overwritten."""
    if torch.compiler.is_compiling():  # the graph may later run under them
        return True
    return has_saved_tensors_hooks()


def notices_overwriting() -> bool:
    """Whether autograd will raise if a tensor saved now is overwritten."""
    return not (is_observed() or hides_overwriting())


def require_prepared(is_prepared: bool) -> None:
    """For a backward pass that depends on what `wants_gradient` said, which a trace freezes."""
    if not is_prepared:
        raise RuntimeError("this call was traced or exported without this gradient; trace it with the gradient wanted")


def is_variable(value: object) -> bool:
    """Whether it is a tensor that may need a gradient. `vmap` hides `requires_grad`, so under it any might."""
    return isinstance(value, Tensor) and (value.requires_grad or (is_transformed() and value.is_floating_point()))


def wants_gradient(tensor: Tensor | None) -> bool:
    """Whether a backward pass may come to ask for this tensor's gradient."""
    return torch.is_grad_enabled() and is_variable(tensor)


def matmul_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which a matmul would take this tensor: autocast's if that is on, or else its own."""
    device = tensor.device.type
    is_cast = not tensor.is_meta and tensor.dtype != torch.float64 and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_cast else tensor.dtype
