"""A model's weights, whether it is wrapped, sharded or neither."""

import re

from torch import Tensor


def without_wrappers(name: str) -> str:
    """A weight's name, less what compiling, activation checkpointing and data parallelism put into it."""
    return re.sub(r"\b(_forward_module|_orig_mod|_checkpoint_wrapped_module|module)\.", "", name)


def is_sharded(weight: Tensor) -> bool:
    return hasattr(weight, "full_tensor")  # DTensor itself is slow to import


def fill_from_whole(weight: Tensor, whole: Tensor) -> None:
    """Copy in the values of the whole weight. A sharded one takes its slice of rank 0's, so every rank must call."""
    if is_sharded(weight):
        from torch.distributed.tensor import distribute_tensor

        whole = distribute_tensor(whole, weight.device_mesh, weight.placements)  # type: ignore[attr-defined]
    weight.copy_(whole)
