"""Pages from notebooks, and the inspection that can fail the site's build."""

import json
import re

import pytest
import yaml
from nbformat import v4

from fla_book import lab
from fla_book.lab.figures import DARK_THEME, INK
from fla_book.lab.files import checkout
from fla_book.tools.chapters import Chapter, all_chapters
from fla_book.tools.site import build, executed, inspection, katex
from fla_book.tools.site.chapter_pages import chapter_files
from fla_book.tools.site.generated_sections import fill_in


def test_a_chapter_becomes_a_page_figures_and_a_notebook():
    picture = lab.draw_boxes("Two boxes", {"heading": [lab.Boxes("ab", 0)]})
    figure = v4.new_output("display_data", {"image/svg+xml": picture.svg, "text/plain": repr(picture)})
    cells = [
        v4.new_markdown_cell("# Title\n\nSee [the next](02_next.py#part), and [another](../2_later/01_far.py)."),
        v4.new_code_cell("draw()", metadata={"tags": ["figure"]}, outputs=[figure]),
        v4.new_markdown_cell('<details markdown="1">\n\nWords.\n\n</details>'),
        v4.new_code_cell("print(42)", metadata={"tags": ["solution"]}, outputs=[v4.new_output("stream", text="42\n")]),
    ]
    files = chapter_files("01_toy", v4.new_notebook(cells=cells))
    page = files["01_toy.md"]
    assert page.startswith("# Title\n\n[Download this chapter as a notebook](01_toy.ipynb)")
    assert "(02_next.md#part)" in page
    assert "(../2_later/01_far.md)" in page
    assert "![Two boxes](figures/01_toy-1-dark.svg#only-dark)" in page
    assert page.index("Words.") < page.index("print(42)") < page.index("\n42\n") < page.rindex("</details>")
    assert INK in files["figures/01_toy-1-light.svg"]
    assert DARK_THEME[INK] in files["figures/01_toy-1-dark.svg"]
    assert INK not in files["figures/01_toy-1-dark.svg"]
    assert (
        "(02_next.ipynb#part), and [another](01_far.ipynb)"
        in json.loads(files["01_toy.ipynb"])["cells"][0]["source"][-1]
    )


@pytest.mark.parametrize(
    "changed", ["chapters/1_a/01_a.py", "chapters/2_b/01_b.py", "package/ops/common/memory.py", "package/speed.json"]
)
def test_a_kept_chapter_is_dropped_when_anything_that_it_could_read_changes(tmp_path, monkeypatch, changed):
    monkeypatch.setattr(executed, "PACKAGE", tmp_path / "package")
    (tmp_path / changed).parent.mkdir(parents=True)
    (tmp_path / changed).write_text("1")
    chapter, notebook = Chapter(tmp_path / "chapters/1_a/01_a.py"), v4.new_notebook(cells=[v4.new_code_cell("1")])
    executed.ExecutedChapters(tmp_path).keep(chapter, notebook)
    assert executed.ExecutedChapters(tmp_path).find(chapter) == notebook
    (tmp_path / changed).write_text("2")
    assert executed.ExecutedChapters(tmp_path).find(chapter) is None


def test_the_navigation_and_the_contents_list_every_chapter_under_its_part():
    chapters = all_chapters()
    navigation = yaml.safe_load(build._configuration(checkout(), chapters, "katex"))["nav"]
    parts = {title: pages for part in navigation[1]["Chapters"] for title, pages in part.items()}
    assert parts["Triton"][0] == {"1.1 Start here": "chapters/1_triton/01_start_here.md"}
    pages = [path for in_part in parts.values() for page in in_part for path in page.values()]
    assert pages == [f"chapters/{chapter.address}.md" for chapter in chapters]
    contents = fill_in("\n<!-- contents -->\n", chapters)
    assert re.findall(r"^### (.+)", contents, re.MULTILINE) == list(parts)
    assert re.findall(r"\]\((.+?)\)", contents) == pages


def test_the_table_of_modules_has_every_extracted_one():
    listed = re.findall(r"^\| `(.+?)` ", fill_in("\n<!-- modules -->\n", []), re.MULTILINE)
    for layer in (checkout() / "fla_book/ops", checkout() / "fla_book/checks"):
        modules = {".".join(path.relative_to(layer).with_suffix("").parts) for path in layer.rglob("[a-z]*.py")}
        assert set() < modules <= set(listed)


def problems(site, body, installed_katex=None):
    (site / "other").mkdir()
    (site / "other/index.html").write_text('<h1 id="there">Other</h1>')
    (site / "index.html").write_text(body)
    return list(inspection.problems(site, installed_katex))


def test_a_sound_page_passes(tmp_path):
    links = '<a id="top" href="#top"></a><a href="other/#there"></a><a href="https://example.com/x"></a>'
    assert problems(tmp_path, f"{links}<code><span>$HOME</span></code>") == []


@pytest.mark.parametrize("link", ["missing/", "other/#nowhere", "#nowhere", "other.md", "figure.svg#only-dark"])
def test_dead_links(tmp_path, link):
    assert problems(tmp_path, f'<a href="{link}"></a>') == [f"index.html: dead link {link}"]


def test_maths_that_markdown_did_not_recognise(tmp_path):
    assert problems(tmp_path, "<p>so $c = $</p>") == ["index.html: a $ is not part of any formula in 'so $c = $'"]


def test_a_formula_that_does_not_parse(tmp_path):
    installed = katex.install(checkout())
    if installed is None:
        pytest.skip("needs npm")
    formulas = r'<span class="arithmatex">\(a &lt; b\)</span><div class="arithmatex">\[\farc{1}{2}\]</div>'
    (problem,) = problems(tmp_path, formulas, installed)
    assert r"Undefined control sequence: \farc" in problem


def test_without_npm_katex_is_linked_and_the_user_is_told(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert re.match(r"https://.*/katex@\d", katex.provide(checkout(), katex.install(checkout()), tmp_path))
    assert "formulas are not checked" in capsys.readouterr().out


@pytest.mark.parametrize("page", ["README.md", "docs/index.md", "docs/api.md", "docs/contributing.md"])
def test_the_examples_in_the_docs_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", (checkout() / page).read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    for example in examples:
        exec(example, {})
