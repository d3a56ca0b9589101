"""A kernel's arguments may be grouped in tuples, plain or named, and these may be nested."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor


def map_fields(function: Callable[[Any], Any], fields: tuple[Any, ...]) -> tuple[Any, ...]:
    """A tuple of the function's results. A `NamedTuple` keeps its type, and so its fields' names."""
    make = getattr(fields, "_make", tuple)
    return make(map(function, fields))


def first_tensor(values: Iterable[Any]) -> Tensor | None:
    for value in values:
        if isinstance(value, Tensor):
            return value
        if isinstance(value, tuple) and (tensor := first_tensor(value)) is not None:
            return tensor
    return None
