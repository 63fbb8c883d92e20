"""The manual's links, its index and its translations."""

import os
import re

import pytest
from manual.pages import BLOCK, CHINESE, DOCS, ENGLISH, ROOT, blocks_of, name_of, text_of


def prose_of(page):
    return BLOCK.sub("", text_of(page))


def links_of(page):
    for link in re.findall(r"\]\(([^):]+)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def anchors_of(page):
    titles = re.findall(r"^#+ (.*)$", prose_of(page), re.M)
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


@pytest.mark.parametrize("page", [*ENGLISH, *CHINESE, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"], ids=name_of)
def test_links_lead_somewhere(page):
    broken = [
        f"{os.path.relpath(target, ROOT)}#{anchor}"
        for target, anchor in links_of(page)
        if not target.exists() or (anchor and anchor not in anchors_of(target))
    ]
    assert broken == []


def test_the_index_lists_every_page():
    listed = {target for target, _ in links_of(DOCS / "README.md")}
    assert set(DOCS.rglob("*.md")) - listed == {DOCS / "README.md"}


def test_the_code_names_only_pages_that_exist():
    files = (file for folder in ("src", "tools", "benchmarks", "fuzz") for file in (ROOT / folder).rglob("*.py"))
    named = {path for file in files for path in re.findall(r"\bdocs/[\w/-]+\.md", text_of(file))}
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_the_readme_shows_the_report_that_the_tutorial_gets():
    command, report = blocks_of(ROOT / "README.md", "console")[0].removeprefix("$ ").split("\n\n", 1)
    assert command in text_of(DOCS / "tutorial.md")
    assert blocks_of(DOCS / "tutorial.md", "text")[0].startswith(report)


@pytest.mark.parametrize("page", CHINESE, ids=name_of)
def test_a_chinese_page_has_the_english_commands_and_rows(page):
    def blocks(page):
        return [re.sub(r" +# .*", "", block) for _, block in BLOCK.findall(text_of(page))]

    def inline_commands(page):
        return re.findall(r"`((?:layerglass|make|pip|--)[^`]*)`", prose_of(page))

    def outline(page):
        return re.findall(r"^(#+|\|)", prose_of(page), re.M)

    for part in (blocks, inline_commands, outline):
        assert part(page) == part(CHINESE[page])
