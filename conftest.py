"""Has nbval, which on its own collects only .ipynb files, run each chapter. Skips the tests that need a GPU."""

import pytest

from fla_book.lab.catalogue import catalogue
from fla_book.lab.checks import DEVICE, Check
from fla_book.tools.chapters import FILE_NAME, Chapter

pytest_plugins = ["pytester"]

SAME_CHECKS = """\
from fla_book.lab.checks import passed as _in_notebook
_in_package = set({labels!r})
assert _in_notebook == _in_package, f"only the notebook or only pytest ran {{sorted(_in_notebook ^ _in_package)}}"
"""


def chapter_collector(path, parent):
    import nbformat
    from nbval.plugin import IPyNbCell, IPyNbFile

    class ChapterFile(IPyNbFile):
        def collect(self):
            chapter = Chapter(self.path)
            self.nb = chapter.notebook()
            cells = {f"cell {i}": cell for i, cell in enumerate(self.nb.cells) if cell.cell_type == "code"}
            checks = catalogue(Check).get(chapter.name, [])
            labels = [check.label(case) for check in checks for case in check.cases if case.runs_here]
            cells["same checks as pytest"] = nbformat.v4.new_code_cell(SAME_CHECKS.format(labels=labels))
            options = {"skip": False, "check": False, "check_exception": False}
            for number, (name, cell) in enumerate(cells.items()):
                yield IPyNbCell.from_parent(self, name=name, cell_num=number, cell=cell, options=options)

    parent.config.option.nbval_lax = parent.config.option.nbval_current_env = True
    return ChapterFile.from_parent(parent, path=path)


@pytest.hookimpl(wrapper=True)
def pytest_collect_file(file_path, parent):
    collectors = yield
    if file_path.parent.name == "chapters" and FILE_NAME.fullmatch(file_path.name):
        return [chapter_collector(file_path, parent)]
    return collectors


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and DEVICE.type != "cuda":
        pytest.skip("needs a GPU")
