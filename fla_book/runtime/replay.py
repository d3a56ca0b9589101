"""Spares the interpreter from working out the same types again and again, which would be most of its time.

For `a + b`, Triton's front end checks and promotes the types, broadcasts the shapes, and then asks its builder for a
few primitive operations. The compiler shares that front end, so it never looks at a tile's values: operands of the same
types always lead to the same primitives. They are recorded the first time, and replayed on the new values afterwards.
"""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import triton.language as tl
from triton.runtime import interpreter as stock

Handle = stock.TensorHandle

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "and", "or", "xor", "lshift", "rshift")
_OTHER_OPERATORS = ("lt", "le", "gt", "ge", "eq", "ne", "neg", "invert", "getitem")
_METHODS = (
    *(f"__{name}__" for name in (*_ARITHMETIC, *_OTHER_OPERATORS)),
    *(f"__r{name}__" for name in _ARITHMETIC),
    "to",
)
_FUNCTIONS = ("arange", "dot", "exp", "full", "load", "maximum", "minimum", "store", "where")
# The owner and name of each builtin that is replayed.
BUILTINS = (*((tl.tensor, name) for name in _METHODS), *((tl, name) for name in _FUNCTIONS))

# A Python number is part of a call's key, so a long run could otherwise collect recordings without end.
MOST_RECORDINGS = 50_000


class _CannotReplay(Exception):
    pass


@dataclasses.dataclass(frozen=True, slots=True)
class _Step:
    """One call of the builder. Values are numbered: first the builtin's operands, then each step's result."""

    primitive: Callable[..., Any]
    arguments: tuple[Any, ...]  # with None where a value goes
    value_numbers: tuple[tuple[int, int], ...]  # each such position, and the number of its value


@dataclasses.dataclass(frozen=True, slots=True)
class _Recording:
    steps: tuple[_Step, ...]
    result_number: int
    result_type: Any

    def replay(self, values: list[Any]) -> Any:
        for step in self.steps:
            arguments = list(step.arguments)
            for position, number in step.value_numbers:
                arguments[position] = values[number]
            values.append(step.primitive(*arguments))
        return tl.tensor(values[self.result_number], self.result_type)


class _Recorder:
    """Stands in for the builder, and notes each call that makes or uses a value."""

    def __init__(self, builder: Any, operands: list[Any]) -> None:
        self._builder, self._values = builder, list(operands)
        self._steps: list[_Step] = []
        self._is_complete = True

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._builder, name)
        if not callable(member):
            return member

        def noted(*arguments: Any, **options: Any) -> Any:
            result = member(*arguments, **options)
            places = [(i, self._number(each)) for i, each in enumerate(arguments) if isinstance(each, Handle)]
            if places or isinstance(result, Handle):
                constants = tuple(None if isinstance(each, Handle) else each for each in arguments)
                self._steps.append(_Step(member, constants, tuple(places)))
                self._values.append(result)
            if options:
                self._is_complete = False
            return result

        return noted

    def _number(self, value: Any) -> int:
        for number, each in enumerate(self._values):
            if each is value:
                return number
        self._is_complete = False  # it was made behind the builder's back
        return -1

    def finish(self, result: Any) -> _Recording | None:
        if not isinstance(result, tl.tensor):
            return None
        recording = _Recording(tuple(self._steps), self._number(result.handle), result.type)
        return recording if self._is_complete else None


_recordings: dict[Hashable, _Recording] = {}


def _key(argument: Any, operands: list[Any]) -> Hashable:
    """All that the front end can see of an argument. A tile's value is added to `operands`."""
    kind: Any = type(argument)
    if kind is tl.tensor:
        operands.append(argument.handle)
        return argument.type.name  # which includes the shape
    if kind is int or argument is None:
        return argument
    if kind is tl.constexpr:
        return kind, _key(argument.value, operands)
    if kind in (tuple, list):
        return kind, *[_key(each, operands) for each in argument]
    if kind in (float, bool, str, slice, tl.dtype):
        return kind, repr(argument)  # not the argument itself, as 0.0 == -0.0 == False
    raise _CannotReplay


def _record(builtin: Callable[..., Any], args: Any, kwargs: Any, key: Hashable, operands: list[Any]) -> Any:
    semantic = stock.interpreter_semantic
    builder = semantic.builder
    semantic.builder = recorder = _Recorder(builder, operands)
    try:
        result = builtin(*args, **kwargs)
    finally:
        semantic.builder = builder
    if recording := recorder.finish(result):
        if len(_recordings) >= MOST_RECORDINGS:
            _recordings.clear()
        _recordings[key] = recording
    return result


def replaying(name: str, builtin: Callable[..., Any]) -> Callable[..., Any]:
    """One of the interpreter's `BUILTINS`, giving the same results sooner."""

    def replayed(*args: Any, **kwargs: Any) -> Any:
        if type(stock.interpreter_semantic.builder) is _Recorder:  # part of a builtin that is being recorded
            return builtin(*args, **kwargs)
        operands: list[Any] = []
        try:
            key = name, *kwargs, *[_key(each, operands) for each in (*args, *kwargs.values())]
        except _CannotReplay:
            return builtin(*args, **kwargs)
        if recording := _recordings.get(key):
            return recording.replay(operands)
        if len(set(map(id, operands))) < len(operands):  # `x * x` cannot show which operand goes where
            return builtin(*args, **kwargs)
        return _record(builtin, args, kwargs, key, operands)

    return replayed
