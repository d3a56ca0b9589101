"""What this machine allows: the kernels or plain PyTorch, and a model of what size."""

import os

import torch

from fla_book.ops.rwkv7.training import has_bfloat16
from fla_book.runtime import kernel_obstacle
from fla_book.tools.errors import ToolError
from fla_book.tools.language.processes import Ranks

BYTES_FOR_A_WEIGHT = 16  # itself, its gradient and AdamW's two averages, all in float32
BYTES_FOR_A_FROZEN_WEIGHT = 4


def suits_kernels(device: torch.device) -> bool:
    return device.type == "cuda" and kernel_obstacle(device) is None


def choose_kernels(asked: bool | None, device: torch.device) -> bool:
    if asked and (obstacle := kernel_obstacle(device)):
        raise ToolError(f"cannot use --kernels: {obstacle}")
    return suits_kernels(device) if asked is None else asked


def way_taken(kernels: bool, device: torch.device, processes: int = 1) -> str:
    """One line for the user."""
    path = "the Triton kernels" if kernels else "the PyTorch path"
    if device.type != "cuda":
        return f"There is no GPU, so this uses {path}{', interpreted and very slowly' if kernels else ''}."
    dtype = "bfloat16" if has_bfloat16(device) else "float32"
    way = f"This uses {path} in {dtype}, on {processes} × {torch.cuda.get_device_name(device)}"
    obstacle = kernel_obstacle(device)
    return f"{way}, because {obstacle}." if obstacle else f"{way}."


def main_memory_bytes() -> int | None:
    """None on Windows, which refuses an allocation that it cannot back."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else None


def require_room(trained: int, frozen: int, ranks: Ranks, shard: bool, remedy: str) -> None:
    """Linux grants more memory than it has, and kills the process that then uses it, with no message."""
    needed = (BYTES_FOR_A_WEIGHT * trained + BYTES_FOR_A_FROZEN_WEIGHT * frozen) // (ranks.count if shard else 1)
    room: int | None
    if ranks.device.type == "cuda":
        place, room = "the GPU", torch.cuda.get_device_properties(ranks.device).total_memory
    else:
        place, room = "this machine", main_memory_bytes()
    if room is not None and needed > room:
        raise ToolError(
            f"out of memory: training {trained:,} weights takes at least {needed / 1e9:,.1f} GB, "
            f"and {place} has {room / 1e9:,.1f} GB; {remedy}"
        )
