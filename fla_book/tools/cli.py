"""The `fla-book` command line."""

import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from fla_book.lab.benchmarks import Benchmark
from fla_book.lab.checks import Check
from fla_book.lab.experiments import Experiment
from fla_book.lab.files import chapters_folder, checkout
from fla_book.lab.front_plot import plot_front
from fla_book.lab.records import MeasurementError
from fla_book.runtime import write_files
from fla_book.runtime.drafts import as_path
from fla_book.tools import benchmarking, checking, extraction, jupyter, selection
from fla_book.tools.chapters import all_chapters, find_chapters
from fla_book.tools.console import console, progress_bars
from fla_book.tools.errors import ToolError, memory_explained, require_checkout, require_packages
from fla_book.tools.execution import execute
from fla_book.tools.faults.report import run_faults
from fla_book.tools.faults.trial import Plan
from fla_book.tools.language import commands as language
from fla_book.tools.paths import path_to_write, svg_to_write
from fla_book.tools.site import build as site_build

app = typer.Typer(
    help="Read, run, check and time the GPU kernels of linear attention, and train a model with them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Names = Annotated[
    list[str] | None,
    typer.Argument(metavar="[NAME]...", help="Part of its name, its chapter's or its operator's. Default: all."),
]
Port = Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on, on loopback.")]


@app.command()
def lab(
    folder: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            parser=path_to_write,
            help="Work on copies here. Default: the chapters of a clone, or else ./fla-book-chapters.",
        ),
    ] = None,
    port: Port = 8888,
    browser: Annotated[bool, typer.Option(help="Open a browser, as well as printing the address.")] = True,
) -> None:
    """Open the first chapter in JupyterLab.

    Chapters that are copied out never overwrite your edits. Delete a copy to get a fresh one.
    """
    require_packages("jupyterlab", "jupytext", "ipykernel")
    folder = folder or path_to_write(chapters_folder() if checkout() else "fla-book-chapters")
    if kept := jupyter.copy_chapters(folder):
        console.print(f"Kept your versions of {', '.join(kept)}")
    console.print(f"The chapters are in {folder}")
    jupyter.open_lab(folder, port=port, browser=browser)


@app.command()
def run(
    chapters: Annotated[
        list[str] | None,
        typer.Argument(metavar="[CHAPTER]...", help="Such as 2.3 or 2, part of a name, or a file. Default: all."),
    ] = None,
) -> None:
    """Execute chapters as notebooks, without a browser."""
    require_packages("nbclient", "jupytext", "ipykernel")
    words = [str(as_path(word)) for word in chapters or []]
    chosen = dict.fromkeys(each for word in words for each in find_chapters(word)) if words else all_chapters()
    with progress_bars() as progress:
        bar = progress.add_task("")
        for chapter in chosen:
            progress.reset(bar, description=chapter.path.name)
            began = time.monotonic()
            execute(chapter, lambda done, total: progress.update(bar, completed=done, total=total))
            console.print(f"ok {chapter.path.name} ({time.monotonic() - began:.0f} s)")


def require_only_extracted(package: Path, modules: dict[str, str]) -> None:
    """Extraction deletes the modules that no chapter accounts for, which is safe only for those that it wrote."""
    mark = extraction.MARK.encode()
    for name in extraction.differences(package, modules):
        if name not in modules and not (package / name).read_bytes().startswith(mark):
            raise ToolError(f"{package / name} is from no chapter; move it out of that folder, which is generated")


@app.command()
def extract(
    check: Annotated[bool, typer.Option("--check", help="Write nothing, and fail if the package is stale.")] = False,
) -> None:
    """Regenerate the package's modules from the chapters."""
    root = require_checkout("jupytext", "ruff")
    modules = extraction.extract(root / "chapters")
    require_only_extracted(root / "fla_book", modules)
    if check and (stale := extraction.differences(root / "fla_book", modules)):
        raise ToolError(f"stale or edited: {', '.join(stale)}; edit the chapters and run `fla-book extract`")
    changed = [] if check else extraction.update(root / "fla_book", modules)
    console.print(f"Updated {', '.join(changed)}" if changed else "The package is up to date.")


@app.command()
def site(
    serve: Annotated[bool, typer.Option("--serve", help="Then serve it, until interrupted.")] = False,
    port: Port = 8000,
) -> None:
    """Run every chapter and build the website, in build/site."""
    root = require_checkout("zensical", "mkdocstrings", "nbclient", "jupytext", "ipykernel")
    built = site_build.build(root)
    console.print(f"The site is in {built}")
    if serve:
        site_build.serve(built, port)


def warn_if_stale() -> None:
    """`check` and `bench` see the extracted package, which a reader who has just edited a chapter may not expect."""
    try:
        root = require_checkout("jupytext", "ruff")
    except ToolError:
        return
    if stale := extraction.differences(root / "fla_book", extraction.extract(root / "chapters")):
        warning = f"The chapters differ from {', '.join(stale)}. Run `fla-book extract` to include your edits."
        console.print(warning, style="yellow")


@app.command()
def check(names: Names = None) -> None:
    """Check the kernels on this machine's device.

    On a GPU the full-size cases run too.
    """
    checks = selection.select(names or [], Check)
    warn_if_stale()
    if checking.run_checks(checks):
        raise typer.Exit(1)


@app.command()
def faults(
    names: Names = None,
    sample: Annotated[int, typer.Option(min=1, help="How many faults of each kind to plant in each function.")] = 3,
    seed: Annotated[int, typer.Option(help="Chooses the sample.")] = 0,
    every: Annotated[bool, typer.Option("--all", help="Plant every fault, in place of a sample.")] = False,
    later: Annotated[bool, typer.Option(help="Try later chapters' checks on what a chapter's own miss.")] = True,
    harmless: Annotated[bool, typer.Option("--harmless", help="Also plant those listed as harmless.")] = False,
    workers: Annotated[int, typer.Option(min=1, help="How many processes to use.")] = 1,
    verbose: Annotated[bool, typer.Option("--verbose", help="Print every planted fault.")] = False,
) -> None:
    """Plant faults in the kernels, and list those that the checks miss.

    The faults exist only in memory, and the checks run on the CPU.
    """
    warn_if_stale()
    plan = Plan(None if every else sample, seed, later_chapters=later, plant_harmless=harmless)
    if run_faults(names or [], plan, workers=workers, verbose=verbose):
        raise typer.Exit(1)


@app.command()
def bench(
    names: Names = None,
    record: Annotated[bool, typer.Option("--record", help="Save the measurements, for the plots to show.")] = False,
    plot: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", parser=svg_to_write, help="Then draw an overview of the records in this SVG file."
        ),
    ] = None,
) -> None:
    """Time the kernels against their peers and the floor.

    With no GPU, show the recorded figures.
    """
    benchmarks: list[Benchmark | Experiment] = selection.select(names or [], Benchmark, Experiment)
    warn_if_stale()
    benchmarking.run_benchmarks(benchmarks, record=record)
    if plot is not None:
        write_files({plot: plot_front().svg})
        console.print(f"Drew the recorded figures in {plot}")


app.command()(language.train)
app.command()(language.generate)


def main() -> None:
    try:
        with memory_explained("close other programs that use the same device, and try again"):
            app(prog_name="fla-book")
    except (ToolError, MeasurementError, OSError) as error:
        sys.exit(f"fla-book: {error}")
