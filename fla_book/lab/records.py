"""Where the JSON files of benchmarks and experiments are kept, and what the two kinds share."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fla_book.lab.files import PACKAGE, checkout
from fla_book.runtime import write_files
from fla_book.runtime.drafts import as_path

FORMAT = 1
SHIPPED = PACKAGE / "measurements"


class MeasurementError(Exception):
    """A measurement cannot be made or read."""


class NotRecordedError(MeasurementError):
    pass


@dataclasses.dataclass(frozen=True)
class Machine:
    card: str
    bytes_per_second: float
    flops_per_second: float
    versions: dict[str, str]


def recording_folder() -> Path:
    """In a checkout, the package's own folder, to be committed. Elsewhere a folder of the user's."""
    if checkout() is not None:
        return SHIPPED
    return as_path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "fla-book/measurements"


def save(record: Any) -> Path:
    """`record` is a `Measurement` or an `Outcome`."""
    path = recording_folder() / f"{record.name}.json"
    write_files({path: json.dumps({"format": FORMAT, **dataclasses.asdict(record)}, indent=1) + "\n"})
    return path


def find(name: str) -> Path:
    """The user's own record if there is one, and otherwise the book's."""
    for folder in (recording_folder(), SHIPPED):
        if (path := folder / f"{name}.json").exists():
            return path
    raise NotRecordedError(f"{name} has not been recorded; on a GPU, run `fla-book bench --record {name}`")


@contextlib.contextmanager
def fields_of(path: Path, kind: str) -> Iterator[dict[str, Any]]:
    """The file's fields. If the block trips over them, the error names the file."""
    try:
        fields = json.loads(path.read_bytes())
        if (version := fields.pop("format")) != FORMAT:
            raise MeasurementError(f"{path} has format {version}; this version of fla_book reads format {FORMAT}")
        yield fields | {"machine": Machine(**fields["machine"])}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise MeasurementError(f"{path} is not {kind}: {error!r}") from error
