"""Where the kernels can be used, and why not elsewhere."""

import importlib.util

import torch

OLDEST_CARD = (8, 0)  # the first whose tensor cores take bfloat16 and TF32
NO_TRITON = None if importlib.util.find_spec("triton") else "Triton is not installed"


def kernel_obstacle(device: torch.device) -> str | None:
    """Why the kernels should not be used on `device`, as a clause for a message. None if nothing is in the way."""
    if NO_TRITON:
        return NO_TRITON
    if device.type not in ("cpu", "cuda", "meta"):
        return f"the kernels do not run on {device.type}"
    if device.type == "cuda" and torch.version.hip is None:
        major, minor = torch.cuda.get_device_capability(device)
        if (major, minor) < OLDEST_CARD:
            name = torch.cuda.get_device_name(device)
            return f"the {name} is an sm{major}{minor} card, and the kernels need sm80 or later"
    return None
