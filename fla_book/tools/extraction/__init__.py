"""Turns the chapters' tagged cells into the modules of `fla_book.ops` and `fla_book.checks`."""

from fla_book.tools.extraction.modules import MARK
from fla_book.tools.extraction.package import differences, extract, update

__all__ = ["MARK", "differences", "extract", "update"]
