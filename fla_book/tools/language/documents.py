"""The documents of a fine-tuning run: one for each line of a JSONL file, and one for each other file."""

import hashlib
import json
import re
from collections.abc import Sequence

from fla_book.tools.errors import ToolError
from fla_book.tools.language.text import TextFile

JSONL_SUFFIXES = ".jsonl", ".ndjson", ".json"
EXPECTED = 'expected one object on each line, such as {"text": "A document."}'
NOT_A_LIST = "with no comma after it and no brackets around them all. `jq -c '.[]' FILE` converts a JSON list"
FIRST_DOCUMENT = re.compile(rb'(\xef\xbb\xbf)?\s*\{[^\r\n]*"text" *:')


def is_jsonl(file: TextFile) -> bool:
    """A pipe has no suffix, and Notepad adds `.txt`, so the first line counts too."""
    return file.path.suffix.lower() in JSONL_SUFFIXES or bool(FIRST_DOCUMENT.match(file.content))


def _text_in(line: str, place: str) -> bytes:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ToolError(f"{place} is not JSON ({error.msg}: column {error.colno}); {EXPECTED}, {NOT_A_LIST}") from error
    except (ValueError, RecursionError) as error:
        raise ToolError(f"{place} cannot be read ({error}); {EXPECTED}") from error
    if not isinstance(record, dict):
        raise ToolError(f"{place} holds a {type(record).__name__}; {EXPECTED}, {NOT_A_LIST}")
    if "text" not in record:
        raise ToolError(f'{place} has no "text" among its keys, {list(record)}; {EXPECTED}')
    if not isinstance(record["text"], str):
        raise ToolError(f'{place} has a "text" that is not a string; {EXPECTED}')
    try:
        return record["text"].encode()
    except UnicodeEncodeError as error:
        raise ToolError(f"{place} has {error.object[error.start]!a}, which is only half of a character") from error


def _documents_in(file: TextFile) -> list[bytes]:
    text = file.text()
    if is_jsonl(file):
        # Files that were joined end to end each leave their byte-order mark.
        lines = enumerate((line.decode("utf-8-sig") for line in text.splitlines()), start=1)
        texts = [_text_in(line, f"{file.path}, line {number},") for number, line in lines if line.strip()]
    else:
        texts = [text.rstrip()]  # editors differ in what they leave after the last line
    documents = [each for each in texts if each]
    if not documents:
        raise ToolError(f"{file.path} has only blank lines or empty texts; expected documents to train on")
    return documents


def documents_of(files: Sequence[TextFile]) -> list[bytes]:
    return [document for file in files for document in _documents_in(file)]


def documents_sha256(documents: Sequence[bytes]) -> str:
    digest = hashlib.sha256()
    for document in documents:
        digest.update(len(document).to_bytes(8, "little"))
        digest.update(document)
    return digest.hexdigest()
