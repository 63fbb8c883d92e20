"""The manual's pages, and the blocks of code on them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
CHINESE = {
    ROOT / "README.zh.md": ROOT / "README.md",
    DOCS / "zh/tutorial.md": DOCS / "tutorial.md",
    DOCS / "zh/ascend.md": DOCS / "guides/ascend.md",
    DOCS / "zh/migrating.md": DOCS / "migrating.md",
}
"""Each with the page that it translates."""
ENGLISH = sorted({ROOT / "README.md", *DOCS.rglob("*.md")} - set(CHINESE))
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)


def text_of(page):
    return page.read_text(encoding="utf-8")


def blocks_of(page, language):
    return [block for kind, block in BLOCK.findall(text_of(page)) if kind == language]


def name_of(page):
    return page.relative_to(ROOT).as_posix().removeprefix("docs/")
