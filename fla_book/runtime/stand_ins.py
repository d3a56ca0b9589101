"""Triton's names, or stand-ins where it cannot be used, so that modules which define kernels can always be imported.

Extraction points the chapters' `import triton.language as tl` here.
"""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fla_book.runtime.support import TRITON_OBSTACLE, require_triton

__all__ = ["JITFunction", "tl", "triton"]


class _Name:
    """A dotted name of Triton's. It can annotate a parameter or be passed on, and a call says what to install."""

    def __getattr__(self, name: str) -> "_Name":
        if name.startswith("_"):  # `inspect` and `typing` probe for such names
            raise AttributeError(name)
        return _Name()

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        require_triton()


@dataclasses.dataclass(frozen=True)
class _Constexpr:
    value: Any

    def __repr__(self) -> str:
        return f"constexpr[{self.value}]"  # as Triton spells it, since a measurement's fingerprint includes this


class _Language(_Name):
    constexpr = _Constexpr


class _UnlaunchableFunction:
    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        self.fn = function

    def __getitem__(self, grid: Any) -> None:
        require_triton()


if TYPE_CHECKING or TRITON_OBSTACLE is None:
    import triton
    import triton.language as tl
    from triton.runtime.jit import JITFunction
else:
    triton, tl, JITFunction = _Name(), _Language(), _UnlaunchableFunction
