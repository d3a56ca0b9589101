"""Runs a chapter as a notebook, with no browser."""

import re
import sys
import tempfile
from collections.abc import Callable
from typing import Any

from fla_book.tools.chapters import Chapter
from fla_book.tools.errors import ToolError, require_kernels


def _describe_failure(chapter: Chapter, source: str, cause: str) -> ToolError:
    cause = " ".join(re.sub(r"\x1b\[[0-9;]*m", "", cause).split())
    before, found, _ = chapter.text().partition(f"\n{source}\n")
    if found:
        return chapter.error(before.count("\n") + 2, f"this cell failed: {cause}")
    return ToolError(f"{chapter.path.name}: the cell that begins {source.strip().splitlines()[0]!r} failed: {cause}")


def execute(chapter: Chapter, on_progress: Callable[[int, int], None] = lambda done, total: None) -> Any:
    """The chapter's notebook with its outputs, run by this very Python."""
    require_kernels()
    from jupyter_client.kernelspec import KernelSpecManager
    from jupyter_client.manager import AsyncKernelManager
    from nbclient import NotebookClient
    from nbclient.exceptions import CellExecutionError, DeadKernelError

    notebook = chapter.notebook()
    started = []

    def on_cell(cell: Any, cell_index: int) -> None:
        started.append(cell.source)
        on_progress(cell_index, len(notebook.cells))

    with tempfile.TemporaryDirectory() as sockets:
        # With no folders to search, "python3" cannot be some other environment's kernel.
        specs = KernelSpecManager(kernel_dirs=[])
        # Sockets in a private folder, except on Windows, where Jupyter has only its default: loopback, with a key.
        connection = {} if sys.platform == "win32" else {"transport": "ipc", "ip": f"{sockets}/kernel"}
        manager = AsyncKernelManager(kernel_spec_manager=specs, **connection)
        client = NotebookClient(notebook, km=manager, on_cell_start=on_cell, record_timing=False, coalesce_streams=True)
        try:
            client.execute(cwd=chapter.path.parent, cleanup_kc=True)
        except CellExecutionError as error:
            raise _describe_failure(chapter, started[-1], f"{error.ename}: {error.evalue}") from error
        except DeadKernelError as error:
            raise _describe_failure(chapter, started[-1], "Python died") from error
    on_progress(len(notebook.cells), len(notebook.cells))
    return notebook
