"""Finds the checks, benchmarks and examples that the chapters put into `fla_book.checks`."""

import importlib
from typing import TypeVar

Kind = TypeVar("Kind")


def catalogue(*kinds: type[Kind]) -> dict[str, list[Kind]]:
    """Everything of these kinds, by chapter, in the book's order."""
    found = {}
    for chapter in importlib.import_module("fla_book.checks").CHAPTERS:
        module = importlib.import_module(f"fla_book.checks.{chapter}")
        found[chapter] = [value for value in vars(module).values() if isinstance(value, kinds)]
    return found


def everything(kind: type[Kind]) -> list[Kind]:
    return [each for in_chapter in catalogue(kind).values() for each in in_chapter]
