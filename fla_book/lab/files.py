"""Where the package and its chapters lie."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent.parent


def checkout() -> Path | None:
    """The repository that the package runs from, or None if it was installed from a wheel."""
    return PACKAGE.parent if (PACKAGE.parent / "mkdocs.yml").is_file() and not (PACKAGE / "chapters").is_dir() else None


def chapters_folder() -> Path:
    return (checkout() or PACKAGE) / "chapters"


def book_text() -> bytes:
    """All the chapters, in order, as a text to train on."""
    return b"".join(path.read_bytes() for path in sorted(chapters_folder().glob("[0-9]*/[0-9]*.py")))
