"""Where the package lies, and writing files so that a failure leaves the old ones whole."""

import os
from collections.abc import Mapping
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent.parent


def checkout() -> Path | None:
    """The repository that the package runs from, or None if it was installed from a wheel."""
    return PACKAGE.parent if (PACKAGE.parent / "mkdocs.yml").is_file() and not (PACKAGE / "chapters").is_dir() else None


def chapters_folder() -> Path:
    return (checkout() or PACKAGE) / "chapters"


def book_text() -> bytes:
    """All the chapters, in order, as a text to train on."""
    return b"".join(path.read_bytes() for path in sorted(chapters_folder().glob("[0-9]*.py")))


def write_files(texts: Mapping[Path, str]) -> None:
    """Write every file beside its place first, and only then rename them all into place."""
    drafts = {path: path.with_name(f".{path.name}.{os.getpid()}.draft") for path in texts}
    try:
        for path, draft in drafts.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(texts[path].encode())
        for path, draft in drafts.items():
            draft.replace(path)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)
