"""Finds the checks or benchmarks that a command's words name."""

import traceback
from collections.abc import Sequence
from typing import TypeVar

from fla_book.lab.benchmarks import Benchmark
from fla_book.lab.catalogue import catalogue
from fla_book.lab.checks import Check
from fla_book.lab.examples import Example
from fla_book.lab.experiments import Experiment
from fla_book.tools.errors import ToolError

Item = TypeVar("Item")
Named = TypeVar("Named", bound=Check | Benchmark | Experiment)


def matching(words: Sequence[str], aliases: Sequence[tuple[Item, str]], kind: str, hint: str) -> list[Item]:
    """The items with one of `words` in the text beside them, or all if there are no words. Every word must match."""
    for word in words:
        if not any(word in names for _, names in aliases):
            raise ToolError(f"no {kind} matches {word!r}; {hint}")
    return [each for each, names in aliases if not words or any(word in names for word in words)]


def select(words: Sequence[str], *kinds: type[Named]) -> list[Named]:
    """Those with one of `words` in their own name, their chapter's, or that of an operator of their chapter."""
    aliases: list[tuple[Named, str]] = []
    try:
        examples = catalogue(Example)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise ToolError(f"cannot import the checks: {error!r} at {place.filename}:{place.lineno}") from error
    for chapter, in_chapter in catalogue(*kinds).items():
        operators = " ".join(example.name for example in examples[chapter])
        aliases += [(each, f"{each.name} {chapter} {operators}") for each in in_chapter]
    known = ", ".join(each.name for each, _ in aliases)
    return matching(words, aliases, kinds[0].__name__.lower(), f"there are {known}")
