"""The private names of torch's that the runtime uses. Look here first when a new version of torch breaks something.

`modules.py` also reads a module's private hooks and parameters.
None of them has a public form, unless its comment says why that will not do.
"""

from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.autograd import forward_ad

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "count_dispatch_modes",
    "find_process_group",
    "has_saved_tensors_hooks",
    "is_forward_mode_on",
    "is_transformed",
    "register_process_group",
    "set_deterministic",
    "unregister_process_group",
]

# These two are asked at every call of an operator, so they are bound directly and not wrapped.
count_dispatch_modes = torch._C._len_torch_dispatch_stack
is_transformed = torch._C._are_functorch_transforms_active  # by `torch.func`


def is_forward_mode_on() -> bool:
    """The public `unpack_dual` answers for one tensor at a time, which is too slow for every call of an operator."""
    return forward_ad._current_level >= 0


def set_deterministic(mode: bool, warn_only: bool) -> None:
    """The public `use_deterministic_algorithms` also tells Inductor, which takes two seconds to import."""
    torch._C._set_deterministic_algorithms(mode, warn_only=warn_only)


def has_saved_tensors_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def find_process_group(name: Any) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name)


def register_process_group(name: Any, group: Any) -> None:
    torch.distributed.distributed_c10d._register_process_group(name, group)


def unregister_process_group(name: Any) -> None:
    torch.distributed.distributed_c10d._unregister_process_group(name)
