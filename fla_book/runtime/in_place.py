"""`pool_operator`: makes a function that overwrites a pool of states known to `torch.compile`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fla_book.runtime.modes import is_eager, is_variable
from fla_book.runtime.registration import Registered


class PoolOperator(Registered):
    def __init__(self, forward: Callable[..., Tensor]) -> None:
        super().__init__(forward, mutates=("pool",))

    def __call__(self, inputs: list[Any], pool: Any, *others: Any) -> Tensor:
        tensors = [each for each in inputs if each is not None] + [pool]
        self.refuse_tangents(tensors)
        if torch.is_grad_enabled() and any(map(is_variable, tensors)):
            raise ValueError(
                "a pool of states is given with a tensor that wants a gradient; expected the call to be under "
                "torch.no_grad(), since it overwrites the states and has no gradient"
            )
        if not is_eager(*tensors):
            return self.registered(*self.signature.flattened((inputs, pool, *others), {}))
        result = self.forward(inputs, pool, *others)
        torch.autograd.graph.increment_version(pool)  # in case an earlier step saved it
        return result


def pool_operator(forward: Callable[..., Tensor]) -> PoolOperator:
    """Like `operator`, for `(inputs, pool, ...) -> output`. It may overwrite `pool`, and has no gradient.

    `inputs` lists all the other floating tensors. Any of them may be None.
    """
    return PoolOperator(forward)
