"""Finds the book's `jit` functions, with their syntax trees and their places in the chapters."""

import ast
import dataclasses
import inspect
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from fla_book.lab.catalogue import catalogue, definitions
from fla_book.lab.examples import Example
from fla_book.lab.files import PACKAGE
from fla_book.runtime.kernel import Kernel
from fla_book.tools.chapters import Chapter, all_chapters
from fla_book.tools.selection import matching


@dataclasses.dataclass(frozen=True, eq=False)
class Function:
    chapter: str
    kernel: Kernel
    file: str
    tree: ast.FunctionDef  # numbered as in `file`

    @property
    def name(self) -> str:
        return f"{self.chapter}.{self.tree.name}"


def _definitions(source: str) -> list[ast.FunctionDef]:
    return [node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)]


def _file_of(module: ModuleType) -> str:
    path = Path(inspect.getfile(module))
    return path.relative_to(PACKAGE.parent if path.is_relative_to(PACKAGE) else path.parent.parent).as_posix()


def functions_of(module: ModuleType, chapter: Chapter | None = None) -> list[Function]:
    """Each is placed in `chapter` if it reads the same there, and otherwise in the module's own file."""
    try:
        in_chapter = {ast.dump(tree): tree for tree in _definitions(chapter.text())} if chapter else {}
    except SyntaxError:  # a reader is part of the way through an edit
        in_chapter = {}
    found = []
    for tree in _definitions(inspect.getsource(module)):
        if isinstance(kernel := vars(module).get(tree.name), Kernel):
            twin = in_chapter.get(ast.dump(tree))
            file = f"chapters/{chapter.address}.py" if chapter and twin else _file_of(module)
            name = module.__name__.rpartition(".")[2]
            found.append(Function(name, kernel, file, twin or tree))
    return found


def book_functions() -> list[Function]:
    """Launched kernels and their helpers alike, in the book's order."""
    chapters = {chapter.name: chapter for chapter in all_chapters()}
    found = []
    for chapter, modules in definitions("ops").items():
        for module, names in modules.items():
            in_module = functions_of(module, chapters.get(chapter))
            found += [dataclasses.replace(each, chapter=chapter) for each in in_module if each.tree.name in names]
    return found


def select(words: Sequence[str], functions: Sequence[Function]) -> list[Function]:
    """Those with one of `words` in their own name, their chapter's, or that of an operator of their chapter."""
    examples = catalogue(Example)
    aliases = [
        (each, " ".join([each.name, *(example.name for example in examples.get(each.chapter, []))]))
        for each in functions
    ]
    known = ", ".join(dict.fromkeys(each.chapter for each in functions))
    return matching(words, aliases, "jit function", f"the chapters that have some are {known}")
