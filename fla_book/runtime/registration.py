"""`operator`: makes a function that launches kernels known to autograd and `torch.compile`."""

import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fla_book.runtime.autograd import Eager, FirstDerivativeOnly, Transformed
from fla_book.runtime.modes import are_plain, is_observed, is_variable
from fla_book.runtime.signatures import FlatSignature
from fla_book.runtime.torch_private import is_forward_mode_on, is_transformed
from fla_book.runtime.tracebacks import show_briefly

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
Backward = Callable[..., Mapping[str, Tensor | None]]


class Call(types.SimpleNamespace):
    """A forward call's arguments and outputs, by name. Of a tensor that was not saved, only an `Outline` is left.

    `wanted` holds the names of the arguments that need a gradient.
    """

    def values(self, *names: str) -> list[Any]:
        return [getattr(self, name) for name in names]

    def wants(self, *names: str) -> list[bool]:
        return [name in self.wanted for name in names]

    def gradient_dtypes(self, *names: str) -> list[torch.dtype | None]:
        """None for each gradient that is not wanted."""
        return [getattr(self, name).dtype if name in self.wanted else None for name in names]


class Outline(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype


Saving = Sequence[str] | Callable[[Call], Sequence[str]]


class Registered:
    """A function that PyTorch's dispatcher knows as one step."""

    def __init__(self, forward: Callable[..., Any], mutates: Sequence[str] = ()) -> None:
        self.forward = forward
        self.signature = FlatSignature(forward, mutates)
        # A namespace for each module, or a notebook's operator would silently replace the package's.
        namespace = forward.__module__.strip("_").replace(".", "_")
        self.registered = torch.library.custom_op(
            f"{namespace}::{forward.__name__}", self.run, mutates_args=mutates, schema=self.signature.schema
        )
        # Launches on shape-only tensors do nothing, so the function also serves to infer its outputs' shapes.
        self.registered.register_fake(self.run)

    def run(self, *inputs: Any) -> Any:
        return self.forward(*self.signature.grouped(inputs))

    def refuse_tangents(self, tensors: Sequence[Tensor]) -> None:
        if is_forward_mode_on() and any(forward_ad.unpack_dual(each).tangent is not None for each in tensors):
            raise NotImplementedError(f"fla_book's {self.forward.__name__} has no forward-mode derivative")


class Operator(Registered, Generic[Parameters, Result]):
    def __init__(self, forward: Callable[Parameters, Result]) -> None:
        super().__init__(forward)
        self.gradients: Backward | None = None
        self.saving: Saving = ()
        self.outputs: Sequence[str] = ()
        self.by_products: Sequence[str] = ()

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        values = (*args, *kwargs.values()) if kwargs else args
        tensors = [value for value in values if value is not None and isinstance(value, Tensor)]
        self.refuse_tangents(tensors)
        if is_observed():
            call: Callable[..., Any] = self.registered
        elif is_transformed():
            call = functools.partial(Transformed.apply, self)
        elif not are_plain(tensors):
            call = self.registered
        elif torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
            call = functools.partial(Eager.apply, self)
        else:
            return self.forward(*args, **kwargs)
        return call(*self.signature.flattened(args, kwargs))

    def backward(
        self, *, saving: Saving = (), outputs: Sequence[str] = (), by_products: Sequence[str] = ()
    ) -> Callable[[Backward], Backward]:
        """Decorates `(call, *upstream gradients) -> {argument's name: its gradient}`.

        `saving` names the tensors whose contents the function reads from `call`, or picks them from the call.
        An operator that returns a tuple names its parts: first the `outputs`, whose upstream gradient is None if they
        were not used, and then the `by_products`, which have no gradient. A single output needs a name only if it
        is to be saved.
        """
        known = [*self.signature.names, *outputs, *by_products]
        if not callable(saving) and (unknown := set(saving) - set(known)):
            raise ValueError(f"saving names {sorted(unknown)}; expected some of {known}")

        def register(gradients: Backward) -> Backward:
            self.gradients, self.saving, self.outputs, self.by_products = gradients, saving, outputs, by_products
            self.registered.register_autograd(self.differentiate, setup_context=self.remember)
            return gradients

        return register

    def remember(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        values = dict(zip(self.signature.names, self.signature.grouped(inputs), strict=True))
        values["wanted"] = {name for name, value in values.items() if is_variable(value)}
        if self.outputs:
            parts = (output,) if isinstance(output, Tensor) else output
            values.update(zip((*self.outputs, *self.by_products), parts, strict=True))
            ctx.mark_non_differentiable(*parts[len(self.outputs) :])
            ctx.set_materialize_grads(False)
        ctx.saved_names = self.saving(Call(**values)) if callable(self.saving) else self.saving
        ctx.save_for_backward(*(values.pop(name) for name in ctx.saved_names))
        ctx.values = {
            name: Outline(value.shape, value.dtype) if isinstance(value, Tensor) else value
            for name, value in values.items()
        }

    def _explained(self, gradients: Backward, call: Call, upstream: Sequence[Any]) -> Mapping[str, Tensor | None]:
        try:
            return gradients(call, *upstream)
        except Exception as error:
            for name, gradient in zip(self.outputs, upstream, strict=False):
                if gradient is None and "NoneType" in str(error):
                    error.add_note(
                        f"The loss did not use `{name}`, so its upstream gradient is None: take it as zeros."
                    )
                    show_briefly(error)
            raise

    def differentiate(self, ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        if self.gradients is None:
            raise RuntimeError(f"{self.forward.__name__} has no backward: give it one with `.backward`")
        saved, upstream = ctx.saved_tensors, upstream[: len(self.outputs) or 1]
        tensors = dict(zip(ctx.saved_names, saved, strict=True))
        # Kernels made these contiguous, but a hook on saved tensors may hand them back with other strides.
        tensors |= {name: tensors[name].contiguous() for name in (*self.outputs, *self.by_products) if name in tensors}
        call = Call(**ctx.values, **tensors)
        if all(each is None for each in upstream):
            gradients: Mapping[str, Tensor | None] = {}
        elif not torch.is_grad_enabled():
            gradients = self._explained(self.gradients, call, upstream)
        else:  # create_graph=True
            with torch.no_grad():
                gradients = self._explained(self.gradients, call, upstream)
            gradients = {
                name: FirstDerivativeOnly.apply(self.forward.__name__, gradient, *upstream, *saved)
                for name, gradient in gradients.items()
                if name in call.wanted
            }
        return tuple(gradients.get(name) if name in call.wanted else None for name in self.signature.flat_names)


def operator(forward: Callable[Parameters, Result]) -> Operator[Parameters, Result]:
    """Register a function that allocates its outputs, fills them with kernels and leaves its inputs alone.

    Its parameters need type annotations, and have no defaults. The last may be a `NamedTuple` of options.
    """
    return Operator(forward)
