"""What the manual says of itself and of the product's messages."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
EXAMPLES = ROOT / "examples" / "README.md"
PAGES = [README, ROOT / "CHANGELOG.md", EXAMPLES, *sorted((ROOT / "docs").glob("*.md"))]
LINK = re.compile(r"\]\(((?!https?:)[^)\s]+)\)")
NUMBER = re.compile(r"(?<![\w.,-])\d+(?:[.,]\d+)*%?(?!\w)")


def prose_of(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def section(page, anchor):
    """The text under the heading that a link's anchor names, with its subsections. None if there is no such heading."""
    prose = prose_of(page)
    for heading in re.finditer(r"^(#+) (.*)$", prose, re.MULTILINE):
        if re.sub(r"[^\w -]", "", heading[2].lower()).replace(" ", "-") == anchor:
            return re.split(rf"^#{{1,{len(heading[1])}}} ", prose[heading.end() :], flags=re.MULTILINE)[0]
    return None


def linked_sections(text):
    targets = (link.split("#") for link in LINK.findall(text))
    return "\n".join(section(ROOT / name, anchor) for name, anchor in targets)


def numbers_in(text):
    return set(NUMBER.findall(LINK.sub("]", text)))


def rows_and_columns(text):
    for table in re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE):
        rows = [line.split("|") for line in table.splitlines()]
        yield from (" ".join(cells) for cells in [*rows, *zip(*rows, strict=True)])


def test_each_headline_figure_stands_beside_its_peers_on_the_page_that_it_links_to():
    _header, *rows = re.findall(r"^\| (.*) \| (.*) \| (.*) \|$", section(README, "figures"), re.MULTILINE)
    assert rows
    for what, ours, peers in rows:
        source = linked_sections(what)
        assert numbers_in(ours), what
        assert numbers_in(what) <= numbers_in(source), what
        assert any(numbers_in(f"{ours} {peers}") <= numbers_in(line) for line in rows_and_columns(source)), what


def test_each_weakness_has_the_figures_of_the_pages_that_it_links_to():
    _table, *weaknesses = section(README, "figures").split("\n- ")
    assert weaknesses
    for weakness in weaknesses:
        assert numbers_in(weakness), weakness
        assert numbers_in(weakness) <= numbers_in(linked_sections(weakness)), weakness


def test_the_demo_starts_with_the_question_of_the_readme():
    question = re.search(r"^```sh\n(.*?)^```", README.read_text(), re.MULTILINE | re.DOTALL)[1]
    demo = (ROOT / "Makefile").read_text().partition("demo: .venv/core-installed\n\t$(BIN)/")[2]
    assert demo.split()[: len(question.split())] == question.split()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_to_a_file_and_a_heading(page):
    broken = []
    for link in LINK.findall(prose_of(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and section(target, anchor) is None):
            broken.append(link)
    assert broken == []


def test_every_example_is_listed():
    assert {path.name for path in EXAMPLES.parent.glob("*.*") if path != EXAMPLES} <= set(
        LINK.findall(EXAMPLES.read_text())
    )


def test_the_messages_that_troubleshooting_quotes_are_those_of_the_code():
    trees = (ast.parse(path.read_text()) for path in (ROOT / "src").rglob("*.py"))
    texts = "\n".join(str(node.value) for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    first_cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs" / "troubleshooting.md").read_text(), re.MULTILINE)
    quotes = [quote for cell in first_cells for quote in re.findall(r"`(.*?)`", cell)]
    assert len(quotes) > 15
    assert [quote for quote in quotes if not all(part.strip() in texts for part in quote.split("..."))] == []
