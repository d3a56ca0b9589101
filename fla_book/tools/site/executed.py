"""Executed chapters, kept in build/ so that the site need not run again what the tests have just run."""

import hashlib
import importlib.metadata
import sys
import sysconfig
from pathlib import Path
from typing import Any

from fla_book.lab.checks import DEVICE
from fla_book.lab.files import PACKAGE
from fla_book.runtime import write_files
from fla_book.tools.chapters import Chapter, all_chapters


def digest_of_inputs(root: Path) -> str:
    """Of all that a chapter's outputs can depend on. That includes the other chapters, which are a text to train on."""
    sources = [chapter.path for chapter in all_chapters(root / "chapters")]
    sources += sorted(path for path in PACKAGE.rglob("*") if path.suffix in (".py", ".json"))
    # Not all of sys.path, to which pytest and some packages add.
    distributions = importlib.metadata.distributions(path=[sysconfig.get_path("purelib")])
    installed = sorted(f"{each.name} {each.version}" for each in distributions)
    contents = [(path.parts[-2:], hashlib.sha256(path.read_bytes()).hexdigest()) for path in sources]
    return hashlib.sha256(repr((sys.version, DEVICE, installed, contents)).encode()).hexdigest()


class ExecutedChapters:
    """Make this before running a chapter, so that an edit during the run is not taken for part of it."""

    def __init__(self, root: Path) -> None:
        self._folder = root / "build/executed"
        self._digest = digest_of_inputs(root)

    def _path(self, chapter: Chapter) -> Path:
        return self._folder / f"{chapter.address}.ipynb"

    def keep(self, chapter: Chapter, notebook: Any) -> None:
        import nbformat

        stamped = nbformat.from_dict(notebook | {"metadata": notebook.metadata | {"inputs": self._digest}})
        write_files({self._path(chapter): nbformat.writes(stamped)})

    def find(self, chapter: Chapter) -> Any:
        """The chapter's notebook with its outputs, or None unless it has been run since the last change."""
        import nbformat

        if not self._path(chapter).is_file():
            return None
        notebook = nbformat.read(self._path(chapter), as_version=4)
        return notebook if notebook.metadata.pop("inputs", None) == self._digest else None
