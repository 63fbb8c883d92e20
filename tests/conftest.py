import pytest
from browser import chromium, new_page, page, serve  # noqa: F401
from click.testing import CliRunner

from layerglass.cli import main


@pytest.fixture
def cli():
    return lambda *words: CliRunner().invoke(main, [str(word) for word in words], catch_exceptions=False)
