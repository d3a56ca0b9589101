"""Reads the list of faults that no check could catch, and finds its entries that match no code."""

import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path

from fla_book.tools.errors import ToolError
from fla_book.tools.faults.finding import find_faults
from fla_book.tools.faults.functions import Function

LIST = Path(__file__).with_name("harmless.toml")

# The reason for each change, by function.
Harmless = Mapping[str, Mapping[str, str]]


def read_harmless(path: Path = LIST) -> Harmless:
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8"))
    except tomllib.TOMLDecodeError as error:
        raise ToolError(f"{path.name}: {error}") from error
    for name, reasons in tables.items():
        if not (isinstance(reasons, dict) and all(isinstance(why, str) and why.strip() for why in reasons.values())):
            raise ToolError(f'{path.name}: {name} should be a table ["chapter.function"] of "change" = "reason"')
    return tables


def unmatched(harmless: Harmless, functions: Sequence[Function]) -> list[tuple[str, str]]:
    """The function and the change of each entry whose code has been edited or removed."""
    listed = [function for function in functions if function.name in harmless]
    possible = {(function.name, fault.change) for function in listed for fault in find_faults(function)}
    return [
        (name, change) for name, reasons in harmless.items() for change in reasons if (name, change) not in possible
    ]
