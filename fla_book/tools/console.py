"""Terminal output: progress bars on standard error, results on standard output."""

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

console = Console(highlight=False, markup=False, soft_wrap=True)


def progress_bars(shown: bool = True) -> Progress:
    errors = Console(stderr=True)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    return Progress(
        *columns,
        console=errors,
        transient=True,
        disable=not (shown and errors.is_terminal),
        redirect_stdout=console.is_terminal,
    )
