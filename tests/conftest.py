import pytest
from browser import chromium, new_page, page, serve  # noqa: F401
from click.testing import CliRunner

from layerglass.cli import main


@pytest.fixture
def cli():
    return lambda *words: CliRunner().invoke(main, [str(word) for word in words], catch_exceptions=False)


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: `make quick` leaves it out")


def pytest_collection_modifyitems(items):
    for item in items:
        if "chromium" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
