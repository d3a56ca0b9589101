"""Where the kernels can be used, and what to tell a user elsewhere."""

import importlib
import os
import re
import sys
import warnings

import torch

# The runtime patches Triton through private names, and some versions miscompile, so only tested ones are trusted.
OLDEST_TRITON, NEWEST_TRITON = (3, 6), (3, 9)
TRITON_REQUIREMENT = "triton>={}.{},<{}.{}".format(*OLDEST_TRITON, NEWEST_TRITON[0], NEWEST_TRITON[1] + 1)
TESTED_TRITONS = "{}.{} to {}.{}".format(*OLDEST_TRITON, *NEWEST_TRITON)
# Another vendor's build of a tested version may lack one of these.
TRITON_INTERNALS = ("triton.backends.nvidia.compiler", "triton.runtime._async_compile", "triton.runtime.interpreter")

OLDEST_GPU = (8, 0)  # the first whose tensor cores take bfloat16 and TF32
WITHOUT_KERNELS = "The `_ref` functions and `RWKV7(kernels=False)` need no kernels."


def major_and_minor(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _triton_obstacle() -> str | None:
    try:
        importlib.import_module("triton")
        importlib.import_module("triton.language")
        version = sys.modules["triton"].__version__
        is_tested = OLDEST_TRITON <= major_and_minor(version) <= NEWEST_TRITON
        if not is_tested and os.environ.get("FLA_BOOK_ANY_TRITON", "0") in ("", "0"):
            return f"Triton {version} is installed, and the kernels are tested with {TESTED_TRITONS}"
        for module in TRITON_INTERNALS:
            importlib.import_module(module)
    except ImportError as error:
        if error.name in ("triton", "triton.language"):  # the second, for a mere folder of that name
            return "Triton is not installed"
        return f"this Triton cannot be used ({error})"
    return None


TRITON_OBSTACLE = _triton_obstacle()


def triton_advice() -> str:
    """How to get a Triton that the kernels can use, as a clause."""
    if sys.platform != "linux":
        return f"the kernels need Triton {TESTED_TRITONS}, which is published only for Linux (on Windows, use WSL)"
    if torch.version.hip is not None:  # a Triton from PyPI would overwrite ROCm's, whose package has another name
        return f"install a ROCm build of torch that comes with Triton {TESTED_TRITONS}"
    return f'run `pip install torch "{TRITON_REQUIREMENT}"`'  # torch is named so that pip keeps the two matched


def require_triton() -> None:
    if TRITON_OBSTACLE:
        raise ImportError(f"{TRITON_OBSTACLE}; {triton_advice()}. {WITHOUT_KERNELS}")


def is_old_gpu(device: torch.device) -> bool:
    """Whether it is an NVIDIA GPU before sm80."""
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and torch.cuda.get_device_capability(device) < OLDEST_GPU


def warn_of_old_gpu(architecture: int) -> None:
    """The kernels do compile for such a GPU, so a call that asks for them goes ahead. `architecture` is as in sm75."""
    if divmod(architecture, 10) < OLDEST_GPU:
        state = f"On this sm{architecture} GPU, fla_book's kernels run untested and without tensor cores."
        warnings.warn(f"{state} {WITHOUT_KERNELS}", stacklevel=1)  # one place, so that Python shows it once


def kernel_obstacle(device: torch.device) -> str | None:
    """Why the kernels should not be used on `device`, as a clause for a message. None if nothing is in the way."""
    if TRITON_OBSTACLE:
        return TRITON_OBSTACLE
    if device.type not in ("cpu", "cuda", "meta"):
        return f"the kernels do not run on {device.type}"
    if is_old_gpu(device):
        name, (major, minor) = torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)
        return f"the {name} is an sm{major}{minor} GPU, and the kernels are written for sm80 or later"
    return None
