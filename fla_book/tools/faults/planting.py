"""Gives a `jit` function another body, in memory, that reports its progress and may hold a fault."""

import ast
import contextlib
import copy
import itertools
import linecache
from collections.abc import Callable, Iterator
from typing import Any

from fla_book.runtime.stand_ins import tl
from fla_book.tools.faults.finding import ONES, ZEROS, Fault
from fla_book.tools.faults.functions import Function

# The line and column at which a statement, or an arm of a conditional expression, begins.
Place = tuple[int, int]

REPORT = "_report"
_serial_numbers = itertools.count()


def _is_arm(node: ast.AST, parent: ast.AST) -> bool:
    return isinstance(parent, ast.IfExp) and node is not parent.test


def _start(node: Any) -> Place:
    return node.lineno, node.col_offset


def places(function: Function) -> dict[ast.AST, Place]:
    """For each node, the place that is reported just before it runs."""
    found: dict[ast.AST, Place] = {function.tree: _start(function.tree)}
    for parent in ast.walk(function.tree):
        for node in ast.iter_child_nodes(parent):
            found[node] = _start(node) if isinstance(node, ast.stmt) or _is_arm(node, parent) else found[parent]
    return found


def _rewritten(node: ast.AST, fault: Fault | None) -> Any:
    """A copy, with the fault in it, and a report before each statement and each arm."""
    if fault and node is fault.node:
        parsed: Any = ast.parse(fault.replacement).body[0]
        return parsed if isinstance(node, ast.stmt) else parsed.value

    def parts(child: Any) -> list[Any]:
        if not isinstance(child, ast.AST):
            return [child]
        new = _rewritten(child, fault)
        if not (isinstance(child, ast.stmt) or _is_arm(child, node)):
            return [new]
        report = ast.Call(ast.Name(REPORT), [ast.Constant(number) for number in _start(child)], [])
        return [ast.Expr(report), new] if isinstance(child, ast.stmt) else [ast.BoolOp(ast.Or(), [report, new])]

    twin = copy.copy(node)
    for name, value in ast.iter_fields(node):
        is_list = isinstance(value, list)
        setattr(twin, name, [part for child in value for part in parts(child)] if is_list else parts(value)[0])
    return twin


def _filled_with(number: int) -> Callable[[Any], Any]:
    return lambda like: tl.full(like.shape, number, like.dtype) if isinstance(like, tl.tensor) else number


@contextlib.contextmanager
def planted(function: Function, report: Callable[[int, int], None], fault: Fault | None = None) -> Iterator[None]:
    """Inside the block, the interpreter runs `function` with `fault`, and calls `report` with each place it reaches."""
    tree = _rewritten(function.tree, fault)
    tree.decorator_list = []
    source, file = ast.unparse(tree) + "\n", f"<planted {next(_serial_numbers)} in {function.name}>"
    original = function.kernel.fn
    names = original.__globals__ | {REPORT: report, ZEROS: _filled_with(0), ONES: _filled_with(1)}
    defined: dict[str, Any] = {}
    exec(compile(source, file, "exec"), names, defined)
    # Triton's interpreter works from a function's source, and this is where `inspect` looks for it.
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    function.kernel.fn = defined[tree.name]
    try:
        yield
    finally:
        function.kernel.fn = original
        linecache.cache.pop(file, None)
