"""A hash of the book's code that a function reaches, to tell when a measurement is out of date."""

import ast
import dataclasses
import dis
import hashlib
import inspect
import textwrap
import types
from collections.abc import Iterator
from typing import Any

from torch import nn

from fla_book.lab.benchmarks import Benchmark
from fla_book.runtime.kernel import Kernel
from fla_book.runtime.registration import Registered
from fla_book.runtime.stand_ins import tl
from fla_book.runtime.tracebacks import BOOK_MODULES


def _tokens(node: ast.AST) -> Iterator[str]:
    """The syntax tree without docstrings or messages, spelled alike by every Python version."""
    if isinstance(node, ast.JoinedStr) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        return
    yield type(node).__name__ + "("
    yield from (repr(value) for _, value in ast.iter_fields(node) if isinstance(value, str | int | float))
    for child in ast.iter_child_nodes(node):
        yield from _tokens(child)
    yield ")"


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _global_names(inner)


def _collect(name: str, value: Any, found: set[str], seen: set[Any]) -> None:
    if isinstance(value, Kernel):
        _collect(name, value.fn, found, seen)
    elif isinstance(value, Benchmark):
        _collect(name, value.workload, found, seen)
    elif isinstance(value, Registered):
        _collect(name, value.forward, found, seen)
        _collect(name, getattr(value, "gradients", None), found, seen)
    elif isinstance(value, int | float | tuple | tl.constexpr):
        found.add(f"{name} = {value!r}")
    elif inspect.isclass(value) and issubclass(value, nn.Module) and value not in seen:
        seen.add(value)
        for member in (*value.__bases__, *vars(value).values()) if value.__module__.startswith(BOOK_MODULES) else ():
            if callable(method := getattr(member, "__func__", member)):
                _collect(name, method, found, seen)
    elif inspect.isclass(value) and hasattr(value, "_fields") and value.__module__.startswith(BOOK_MODULES):
        found.add(f"{name}{value._fields} = {getattr(value, '_field_defaults', None)}")
        for member in vars(value).values():
            if inspect.isfunction(method := getattr(member, "fget", member)):
                _collect(name, method, found, seen)
    elif dataclasses.is_dataclass(value) and type(value).__module__.startswith(BOOK_MODULES):
        for field, member in vars(value).items():
            _collect(field, member, found, seen)
    elif inspect.isfunction(value) and value not in seen:
        seen.add(value)
        inner = inspect.unwrap(value)
        if not inner.__module__.startswith(BOOK_MODULES):
            return
        definition = ast.parse(textwrap.dedent(inspect.getsource(inner))).body[0]
        found.add(" ".join(_tokens(definition)))
        for used in _global_names(inner.__code__):
            _collect(used, inner.__globals__.get(used), found, seen)
        for default in filter(inspect.isclass, (*(inner.__defaults__ or ()), *(inner.__kwdefaults__ or {}).values())):
            _collect(name, default, found, seen)


def fingerprint(function: Any) -> str:
    """The same for a chapter's cells and for the module extracted from them. Comments and layout do not count."""
    found: set[str] = set()
    _collect("", function, found, set())
    return hashlib.sha256("\n".join(sorted(found)).encode()).hexdigest()[:16]
