"""One extracted module: the cells that the chapters send to it, under the imports that they need."""

import ast
import dataclasses
import json
import re
import textwrap

from fla_book.tools.cells import Cell
from fla_book.tools.chapters import Chapter
from fla_book.tools.extraction.names import Scope, defined_names, import_nodes

MARK = "# Extracted from "


def wrapped(text: str, first: str, later: str) -> str:
    """Lines of at most 120 columns, which begin with these prefixes and break only at spaces."""
    return textwrap.fill(
        text, 120, initial_indent=first, subsequent_indent=later, break_long_words=False, break_on_hyphens=False
    )


def generated(sources: list[str], summary: str, body: str = "") -> str:
    """The text of a file that says where it came from. It has yet to be formatted."""
    paths = ", ".join(f"chapters/{source}" for source in sources)
    header = wrapped(f"{paths}. Edit there, and run `fla-book extract`.", MARK, "# ")
    docstring = json.dumps(f"{summary}.", ensure_ascii=False)
    return f'{header}\n""{docstring}""\n\n{body}\n'


def _without_imports(cell: Cell) -> str:
    source = cell.source
    for node in import_nodes(cell):
        statement = ast.get_source_segment("\n" * (cell.line - 1) + cell.source, node) or ""
        source = re.sub(
            rf"(^|; *){re.escape(statement)}(?:; *|(?= *(#|$)))", r"\1", source, count=1, flags=re.MULTILINE
        )
    return source


@dataclasses.dataclass
class Module:
    name: str  # in full, such as "fla_book.ops.common.memory"
    summary: str
    sources: list[str] = dataclasses.field(default_factory=list)
    imports: set[str] = dataclasses.field(default_factory=set)
    code: list[str] = dataclasses.field(default_factory=list)
    meanings: dict[str, str] = dataclasses.field(default_factory=dict)  # the dotted path of each global name
    defined: set[str] = dataclasses.field(default_factory=set)

    def add(self, chapter: Chapter, scope: Scope, cell: Cell) -> None:
        for name in defined_names(cell):
            if name in self.defined:
                raise chapter.error(cell.line, f"{name} is already defined in {self.name}")
            self.defined.add(name)
            self._bind(name, f"{self.name}.{name}", chapter, cell)
        for name, origin in scope.needs(cell):
            is_submodule = origin.path.startswith(f"{name}.")  # `import a.b` binds a
            self._bind(name, name if is_submodule else origin.path, chapter, cell)
            if origin.statement and not origin.is_in(self.name):
                self.imports.add(origin.statement)
        if (source := f"{chapter.address}.py") not in self.sources:
            self.sources.append(source)
        self.code.append(_without_imports(cell))

    def _bind(self, name: str, path: str, chapter: Chapter, cell: Cell) -> None:
        """Cells from two chapters share this module's names, so they must agree on what each means."""
        if self.meanings.setdefault(name, path) != path:
            raise chapter.error(cell.line, f"{name} is {path} here, but {self.meanings[name]} elsewhere in {self.name}")

    def text(self) -> str:
        return generated(self.sources, self.summary, "\n\n\n".join(["\n".join(sorted(self.imports)), *self.code]))
