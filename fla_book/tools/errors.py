"""Failures that the command reports in one line, with no traceback."""

import contextlib
import importlib.util
from collections.abc import Iterator
from pathlib import Path

from fla_book.lab.files import checkout
from fla_book.runtime.memory import is_out_of_memory
from fla_book.runtime.support import TRITON_OBSTACLE, triton_advice


class ToolError(Exception):
    pass


@contextlib.contextmanager
def memory_explained(remedy: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise ToolError(f"out of memory; {remedy}") from error


def require_packages(*packages: str, remedy: str = "install fla_book with its `notebooks` extra") -> None:
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        raise ToolError(f"this needs {', '.join(missing)}: {remedy}")


def require_kernels() -> None:
    """For the commands that run kernels, or chapters."""
    if TRITON_OBSTACLE:
        raise ToolError(f"{TRITON_OBSTACLE}; {triton_advice()}")


def require_checkout(*packages: str) -> Path:
    """The repository's root, for the commands that work on the book's sources with these development packages."""
    root = checkout()
    if root is None:
        raise ToolError("this works only in a clone of the repository, not in an installed package")
    require_packages(*packages, remedy="run it as `uv run fla-book`, which installs the development tools")
    return root
