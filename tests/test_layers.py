"""Imports point one way: down from the tools to the runtime, and from each chapter to earlier ones."""

import ast
import graphlib
import importlib.util
import sys

import pytest

from fla_book.checks import CHAPTERS
from fla_book.lab.files import PACKAGE

# What each layer may import, besides itself.
BELOW = {
    "runtime": set(),
    "ops": {"runtime"},
    "lab": {"runtime"},
    "checks": {"runtime", "ops", "lab"},
    "tools": {"runtime", "ops", "lab", "checks"},
    "__init__": {"runtime", "ops"},
    "__main__": {"tools"},
}
FILES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imported_by(module):
    """The modules that its import statements name, those inside functions included."""
    package = module if FILES[module].name == "__init__.py" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(FILES[module].read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (inner if (inner := f"{source}.{alias.name}") in FILES else source for alias in node.names)


@pytest.fixture(scope="module")
def imports():
    return {module: set(imported_by(module)) for module in FILES}


def layer_of(module):
    return FILES[module].relative_to(PACKAGE).parts[0].removesuffix(".py")


def within_package(imports):
    return [(module, used) for module in imports for used in imports[module] & FILES.keys()]


def test_a_layer_imports_only_those_below_it(imports):
    assert set(map(layer_of, FILES)) == BELOW.keys()
    allowed = {module: {layer_of(module), *BELOW[layer_of(module)]} for module in FILES}
    assert [(module, used) for module, used in within_package(imports) if layer_of(used) not in allowed[module]] == []


def test_a_chapter_imports_no_later_one(imports):
    number = {f"fla_book.{layer}.{name}": i for i, name in enumerate(CHAPTERS) for layer in ("ops", "checks")}
    between_chapters = [pair for pair in within_package(imports) if number.keys() >= set(pair)]
    assert between_chapters
    assert [(module, used) for module, used in between_chapters if number[used] > number[module]] == []


def test_no_imports_form_a_cycle(imports):
    graphlib.TopologicalSorter(imports).prepare()


def test_the_operators_need_only_torch_triton_and_numpy(imports):
    allowed = {"fla_book", "torch", "triton", "numpy", *sys.stdlib_module_names}
    loaded = [module for module in FILES if layer_of(module) in {"__init__", *BELOW["__init__"]}]
    assert [(each, used) for each in loaded for used in imports[each] if used.partition(".")[0] not in allowed] == []
