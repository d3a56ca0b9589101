"""The parts of the site's own pages that follow from the book: contents, API reference and measurements."""

import collections
from collections.abc import Callable, Sequence

from fla_book.lab import first_call, measurements, overview
from fla_book.lab.benchmarks import Benchmark
from fla_book.lab.catalogue import catalogue
from fla_book.lab.reports import measured_on, report
from fla_book.tools.cells import code_cells
from fla_book.tools.chapters import Chapter, by_part, contents
from fla_book.tools.extraction.names import public_names


def _link(chapter: Chapter) -> str:
    return f"[{chapter.title()}](chapters/{chapter.address}.md)"


def _contents(chapters: Sequence[Chapter]) -> str:
    lines = []
    for title, in_part in by_part(chapters).items():
        lines += ["", f"### {title}", ""]
        for chapter in in_part:
            operators = [f"`{name}`" for name in public_names(code_cells(chapter)) if not name.endswith("_ref")]
            lines.append(f"- {chapter.number} {_link(chapter)}" + (f": {', '.join(operators)}" if operators else ""))
    return "\n".join(lines)


def _reference(chapters: Sequence[Chapter]) -> str:
    blocks = []
    for chapter in chapters:
        modules = public_names(code_cells(chapter))
        names = sorted(modules, key=lambda name: name.endswith("_ref"))
        blocks += [f"## {chapter.title()}"] if names else []
        blocks += [f"::: {modules[name]}.{name}\n\nExplained in {_link(chapter)}." for name in names]
    return "\n\n".join(blocks)


def _modules(_: Sequence[Chapter]) -> str:
    rows = [f"| `{module}` | {purpose} |" for module, purpose in contents()["modules"].items()]
    return "\n".join(["| Module | Holds |", "|---|---|", *rows])


def _method(_: Sequence[Chapter]) -> str:
    machines, methods = collections.defaultdict(list), collections.defaultdict(list)
    for each, measurement in overview.recorded_benchmarks():
        machines[measured_on(measurement.machine)].append(f"`{each.name}`")
        methods[measurement.method].append(f"`{each.name}`")
    blocks = []
    for texts in (machines, methods):
        usual, *others = sorted(texts, key=lambda text: -len(texts[text]))
        blocks += [usual, *(f"For {', '.join(texts[text])} instead: {text}" for text in others)]
    return "\n\n".join([*blocks, first_call.METHOD])


def _measurements(chapters: Sequence[Chapter]) -> str:
    blocks, benchmarks = [], catalogue(Benchmark)
    for chapter in chapters:
        for each in benchmarks.get(chapter.name, []):
            source = f"Plotted and explained in {_link(chapter)}. To measure it, run `fla-book bench {each.name}`."
            blocks += [f"### {each.title} {{ #{each.name} }}", source, report(each, measurements.load(each.name))]
    return "\n\n".join(blocks)


SECTIONS: dict[str, Callable[[Sequence[Chapter]], str]] = {
    "contents": _contents,
    "reference": _reference,
    "modules": _modules,
    "targets": lambda _: overview.targets_table(overview.recorded_benchmarks()),
    "conditions": lambda _: overview.conditions_table(overview.recorded_benchmarks()),
    "losses": lambda _: overview.losses_table(overview.recorded_benchmarks()),
    "host times": lambda _: overview.host_table(overview.recorded_benchmarks()),
    "method": _method,
    "measurements": _measurements,
}


def fill_in(page: str, chapters: Sequence[Chapter]) -> str:
    """Replace each placeholder, such as `<!-- contents -->` on a line of its own, with its section."""
    for name, section in SECTIONS.items():
        if (placeholder := f"\n<!-- {name} -->\n") in page:
            page = page.replace(placeholder, f"\n{section(chapters)}\n")
    return page
