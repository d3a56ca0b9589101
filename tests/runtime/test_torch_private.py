"""The runtime's uses of torch's private names are all in one module."""

import re

from fla_book.lab.files import PACKAGE

PRIVATE_NAME = re.compile(r"\b(?:torch|dist|forward_ad)(?:\.\w+)*(?:\.| import )_[A-Za-z]")


def test_no_other_module_of_the_runtime_uses_one():
    modules = (PACKAGE / "runtime").glob("*.py")
    assert [path.name for path in modules if PRIVATE_NAME.search(path.read_text("utf-8"))] == ["torch_private.py"]
