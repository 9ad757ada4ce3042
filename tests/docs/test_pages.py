"""What the docs point at exists: pages, anchors, files and messages."""

import re

import pytest

from support.processes import ROOT

SOURCE_FOLDERS = ("connectors", "deploy", "protos", "runners", "services")
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```$", "", page.read_text())


def anchors(page):
    """As GitHub names them."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Yields the file and the anchor of each relative link."""
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def source_files(*suffixes):
    files = (file for folder in SOURCE_FOLDERS for file in (ROOT / folder).rglob("*"))
    return [file for file in files if file.suffix in suffixes]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_relative_link_has_its_file_and_anchor(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    listed = {file for file, _ in links(ROOT / "README.md")}
    assert set(ROOT.resolve().glob("docs/**/*.md")) - listed == set()


def test_the_source_names_only_pages_that_exist():
    files = source_files(".py", ".proto", ".yaml", ".txt", ".sh", ".Dockerfile")
    named = {name for file in files for name in re.findall(r"\bdocs/\S+?\.md", file.read_text())}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_troubleshooting_quotes_only_real_messages():
    """A quotation is a row's first cell, or follows "says". An ellipsis stands for a variable."""
    guide = (ROOT / "docs/guides/troubleshooting.md").read_text()
    quotations = re.findall(r"(?m)(?:^\| |says )`([^`]+)` \|", guide)
    assert len(quotations) > 15
    source = "".join(file.read_text() for file in source_files(".py"))
    patterns = [".*".join(map(re.escape, quotation.split("…"))) for quotation in quotations]
    assert [pattern for pattern in patterns if not re.search(pattern, source)] == []
