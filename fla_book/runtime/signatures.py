"""An operator's parameters as PyTorch's dispatcher needs them, with a final `NamedTuple` spread into its fields."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch


class FlatSignature:
    def __init__(self, function: Callable[..., Any], mutates: Sequence[str] = ()) -> None:
        signature = inspect.signature(function)
        *leading, last = parameters = list(signature.parameters.values())
        self.names = list(signature.parameters)
        self.options = last.annotation if hasattr(last.annotation, "_fields") else None
        if self.options is not None:
            fields = self.options.__annotations__.items()
            parameters = [*leading, *(last.replace(name=name, annotation=kind) for name, kind in fields)]
        self.flat_names = [each.name for each in parameters]

        def prototype() -> None: ...

        prototype.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        self.schema = torch.library.infer_schema(prototype, mutates_args=mutates)

    def flattened(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        values = (*args, *(kwargs[name] for name in self.names[len(args) :])) if kwargs else args
        return values if self.options is None else (*values[:-1], *values[-1])

    def grouped(self, inputs: Sequence[Any]) -> Sequence[Any]:
        last = len(self.names) - 1
        return inputs if self.options is None else (*inputs[:last], self.options(*inputs[last:]))
