"""Turns the chapters' tagged cells into the modules of `fla_book.ops` and `fla_book.checks`."""

import ast
import copy
import json
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from fla_book.runtime import write_files
from fla_book.tools.cells import Cell, code_cells
from fla_book.tools.chapters import FILE_NAME, Chapter, all_chapters
from fla_book.tools.errors import ToolError

GENERATED_FOLDERS = ("ops", "checks")
HEADER = "# Extracted from chapters/{}. Edit there, and run `fla-book extract`.\n"
OPS_MAY_IMPORT = {"torch", "numpy", *sys.stdlib_module_names}
STAND_INS = "fla_book.runtime.stand_ins"
TRITON_NAMES = {("tl", "triton.language"), ("triton", "triton")}  # each with its dotted path
# Given here, so that no configuration file can change the extracted bytes.
RUFF_SETTINGS = ("line-length=120", "target-version='py311'", "lint.isort.known-first-party=['fla_book']")


def _ruff(source: str, *command: str) -> str:
    settings = [part for setting in RUFF_SETTINGS for part in ("--config", setting)]
    arguments = [sys.executable, "-m", "ruff", *command, "--isolated", "--no-cache", "--quiet", *settings, "-"]
    result = subprocess.run(arguments, input=source, capture_output=True, encoding="utf-8", check=False)
    if result.returncode:
        raise ToolError(f"ruff failed: {' '.join(result.stderr.split())}")
    return result.stdout


def _tidy(source: str) -> str:
    return _ruff(_ruff(source, "check", "--select=F401,I", "--fix-only"), "format")


def _imports(cells: Sequence[Cell]) -> list[ast.Import | ast.ImportFrom]:
    return [node for cell in cells for node in cell.tree.body if isinstance(node, ast.Import | ast.ImportFrom)]


def _imported_paths(node: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, str]]:
    """For each thing imported, the name that it gets and its full dotted path."""
    for alias in node.names:
        if isinstance(node, ast.ImportFrom):
            yield alias.asname or alias.name, f"{node.module}.{alias.name}"
        else:
            yield alias.asname or alias.name.partition(".")[0], alias.name


def _for_the_package(node: ast.Import | ast.ImportFrom) -> list[str]:
    """The import's statements, with Triton taken from the runtime, which has stand-ins for where it is missing."""
    statements = []
    for alias, imported in zip(node.names, _imported_paths(node), strict=True):
        alone = copy.copy(node)
        alone.names = [alias]
        name, _ = imported
        statements.append(f"from {STAND_INS} import {name}" if imported in TRITON_NAMES else ast.unparse(alone))
    return statements


def _defined_names(cells: Sequence[Cell]) -> list[str]:
    names = []
    for node in (node for cell in cells for node in cell.tree.body):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.append(node.name)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            names += [n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
    return names


def _tagged(cells: Sequence[Cell], *tags: str) -> list[Cell]:
    return [cell for cell in cells if cell.tag in tags]


def _check_imports(chapter: Chapter, cells: Sequence[Cell], earlier: Sequence[str]) -> None:
    """A chapter may build only on earlier ones, and its operators on neither the lab nor other libraries."""
    earlier_ops = [f"fla_book.ops.{name}." for name in earlier]
    for_ops = ("fla_book.runtime.", *earlier_ops)
    for_chapter = (*for_ops, "fla_book.lab.", *(f"fla_book.checks.{name}." for name in earlier))
    in_ops = {n.id for cell in _tagged(cells, "ops", "api") for n in ast.walk(cell.tree) if isinstance(n, ast.Name)}
    for node in _imports(cells):
        for name, path in _imported_paths(node):
            if (name, path) in TRITON_NAMES:
                continue
            library = path.partition(".")[0]
            if library == "fla_book" and not f"{path}.".startswith(for_chapter):
                raise chapter.error(
                    node.lineno, f"imports {path}; expected runtime, lab or an earlier chapter's module"
                )
            if name in in_ops and library not in OPS_MAY_IMPORT and not f"{path}.".startswith(for_ops):
                raise chapter.error(
                    node.lineno, f"an ops or api cell uses {path}, which `import fla_book` must not need"
                )


def _check_self_contained(chapter: Chapter, cells: Sequence[Cell], imports: str) -> None:
    """Lint the cells alone, each on its own lines of the chapter, for names that only other cells define."""
    source = imports.replace("\n", "; ")
    for cell in cells:
        source += "\n" * (cell.line - 1 - source.count("\n")) + cell.source
    for finding in json.loads(_ruff(source, "check", "--select=F821", "--output-format=json", "--exit-zero") or "[]"):
        raise chapter.error(finding["location"]["row"], f"{finding['message']}: no cell of this module defines it")


def _without_imports(cell: Cell) -> str:
    source = cell.source
    for node in _imports([cell]):
        statement = ast.get_source_segment("\n" * (cell.line - 1) + cell.source, node) or ""
        source = re.sub(
            rf"(^|; *){re.escape(statement)}(?:; *|(?= *(#|$)))", r"\1", source, count=1, flags=re.MULTILINE
        )
    return source


def _module(chapter: Chapter, summary: str, imports: Sequence[str], cells: Sequence[Cell]) -> str:
    _check_self_contained(chapter, cells, "\n".join(imports))
    docstring = json.dumps(f"{chapter.title()}: {summary}.", ensure_ascii=False)
    head = f'{HEADER.format(chapter.path.name)}""{docstring}""\n\n' + "\n".join(imports)
    return _tidy("\n\n\n".join([head, *map(_without_imports, cells)]) + "\n")


def public_names(cells: Sequence[Cell]) -> list[str]:
    return [name for name in _defined_names(_tagged(cells, "api")) if not name.startswith("_")]


def _check_file_names(folder: Path, chapters: Sequence[Chapter]) -> None:
    for path in folder.glob("[0-9]*.py"):
        if not FILE_NAME.fullmatch(path.name):
            raise ToolError(f"{path.name}: expected a name like 07_lower_case_words.py")
    names = [chapter.name for chapter in chapters]
    for chapter in chapters:
        if names.count(chapter.name) > 1:
            raise ToolError(f"{chapter.path.name}: another chapter is also called {chapter.name}")


def extract(folder: Path) -> dict[str, str]:
    """The text of every generated module, by its path in the package, from the chapters in `folder`."""
    chapters = all_chapters(folder)
    _check_file_names(folder, chapters)
    names = [chapter.name for chapter in chapters]
    modules: dict[str, str] = {}
    public: dict[str, str] = {}
    for index, chapter in enumerate(chapters):
        cells = code_cells(chapter)
        _check_imports(chapter, cells, earlier=names[:index])
        imports = [statement for node in _imports(cells) for statement in _for_the_package(node)]
        ops = _tagged(cells, "ops", "api")
        modules[f"ops/{chapter.name}.py"] = _module(chapter, "references, kernels and operators", imports, ops)
        imports += [f"from fla_book.ops.{chapter.name} import {name}" for name in _defined_names(ops)]
        checks = _tagged(cells, "checks")
        modules[f"checks/{chapter.name}.py"] = _module(chapter, "checks and benchmarks", imports, checks)
        for name in public_names(cells):
            if public.setdefault(name, chapter.name) != chapter.name:
                raise ToolError(f"{chapter.path.name}: {name} is already exported by the chapter {public[name]}")
    exports = "".join(f"from fla_book.ops.{chapter} import {name}\n" for name, chapter in public.items())
    indexes = {
        "ops/__init__.py": '"""References, kernels and operators: one module for each chapter."""\n',
        "ops/_public.py": f'"""What the cells tagged `api` define."""\n\n{exports}\n__all__ = {sorted(public)}\n',
        "checks/__init__.py": f'"""Checks and benchmarks: one module for each chapter."""\n\nCHAPTERS = {names}\n',
    }
    return modules | {path: _tidy(HEADER.format("*.py") + text) for path, text in indexes.items()}


def differences(package: Path, modules: dict[str, str]) -> list[str]:
    """The generated files in `package` that are missing, stale, edited or left over."""
    present = {
        f"{folder}/{path.name}": path.read_bytes()
        for folder in GENERATED_FOLDERS
        for path in (package / folder).glob("*.py")
    }
    wanted = {name: text.encode() for name, text in modules.items()}
    return sorted(name for name in present.keys() | wanted.keys() if present.get(name) != wanted.get(name))


def update(package: Path, modules: dict[str, str]) -> list[str]:
    changed = differences(package, modules)
    write_files({package / name: modules[name] for name in changed if name in modules})
    for name in changed:
        if name not in modules:
            (package / name).unlink()
    return changed
