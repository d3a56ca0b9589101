"""Talking to the other processes of a group. An operator cannot take a group, so it takes the group's name."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from fla_book.runtime.kernel import has_data
from fla_book.runtime.torch_private import find_process_group


def group_name(process_group: Any) -> str | None:
    if process_group is None:
        return None
    if not isinstance(process_group, dist.ProcessGroup):
        kind = type(process_group).__name__
        raise TypeError(f"process_group is of type {kind}; expected a ProcessGroup that holds this rank, or None")
    return process_group.group_name


def rank_and_count(group: str | None) -> tuple[int, int]:
    """This process's number in the group, and how many there are. With no group it is rank 0 of 1."""
    if group is None:
        return 0, 1
    process_group = find_process_group(group)
    return process_group.rank(), process_group.size()


def gather_ranks(tensor: Tensor, group: str) -> Tensor:
    """Every rank's tensor, stacked in the order of the ranks."""
    process_group = find_process_group(group)
    stack = tensor.new_empty(process_group.size(), *tensor.shape)
    if has_data(tensor):
        dist.all_gather_into_tensor(stack.view(-1), tensor.contiguous().view(-1), group=process_group)
    return stack


def sum_over_ranks(tensor: Tensor, group: str | None) -> None:
    """Replace the contents of every rank's tensor by the sum of them all."""
    if group is not None and has_data(tensor):
        dist.all_reduce(tensor, group=find_process_group(group))
