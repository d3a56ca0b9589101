"""Finds the chapters, and reads them as notebooks."""

import dataclasses
import re
from pathlib import Path
from typing import Any

from fla_book.lab.files import chapters_folder
from fla_book.tools.errors import ToolError

FILE_NAME = re.compile(r"\d+_([a-z][a-z0-9_]*)\.py")


@dataclasses.dataclass(frozen=True)
class Chapter:
    path: Path

    @property
    def name(self) -> str:
        """The file's name without its number, which is also the name of its modules."""
        return re.sub(r"^\d+_", "", self.path.stem)

    def text(self) -> str:
        """The source, whichever line ends and byte-order mark it was saved with."""
        try:
            return self.path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise self.error(error.object.count(b"\n", 0, error.start) + 1, "this is not UTF-8 text") from error

    def title(self) -> str:
        heading = re.search(r"^# # (.+)", self.text(), re.MULTILINE)
        return heading[1] if heading else self.name

    def notebook(self) -> Any:
        import jupytext
        from jupytext.config import load_jupytext_configuration_file

        config = load_jupytext_configuration_file(str(chapters_folder() / "jupytext.toml"))
        text = self.text()
        try:
            return jupytext.reads(text, "ipynb" if self.path.suffix == ".ipynb" else "py:percent", config=config)
        except Exception as error:  # Jupytext passes on whatever its YAML and JSON parsers raise
            raise self.error(1, f"cannot be read as a notebook: {' '.join(str(error).split())}") from error

    def error(self, line: int, message: str) -> ToolError:
        return ToolError(f"{self.path.name}:{line}: {message}")


def all_chapters(folder: Path | None = None) -> list[Chapter]:
    folder = folder or chapters_folder()
    return [Chapter(path) for path in sorted(folder.glob("*.py")) if FILE_NAME.fullmatch(path.name)]


def find_chapters(word: str) -> list[Chapter]:
    """The file at a path, or else the chapters with that number or with that in their name."""
    if Path(word).is_file():
        if Path(word).suffix not in (".py", ".ipynb"):
            raise ToolError(f"{word} is not a notebook; expected a .py or .ipynb file")
        return [Chapter(Path(word).resolve())]
    chapters = all_chapters()
    if word.isdecimal():
        found = [each for each in chapters if int(each.path.name.partition("_")[0]) == int(word)]
    else:
        found = [each for each in chapters if word in each.path.name]
    if not found:
        raise ToolError(f"no chapter or file is called {word!r}; there are {', '.join(c.path.stem for c in chapters)}")
    return found
