"""`layerglass view`"""

from __future__ import annotations

import contextlib
import gc
import os
import sys
import time
from typing import TYPE_CHECKING

import click

from layerglass.base.errors import LayerglassError
from layerglass.cli._options import examples
from layerglass.viewer.signals import stop_signals

if TYPE_CHECKING:
    from layerglass.viewer.server import Viewer

_QUICK_FAILURE = 0.3  # Seconds. Most bad files fail sooner, and then no browser opens for nothing.
_SIGNAL_POLL = 0.1
_OBJECTS_PER_COLLECTION = 100_000  # A large graph is millions of objects, and a visit to all holds up a request.

_EXAMPLES = examples("view model.onnx", "view report.json runs/sweep --no-browser")


@click.command("view", epilog=_EXAMPLES)
@click.argument("paths", nargs=-1, metavar="PATH...")
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="[default: a free one]")
@click.option("--host", metavar="ADDRESS", help="Listen here, not on this machine alone.")
@click.option("--bind_all", is_flag=True, help="Listen on every address of this machine.")
@click.option("--no-browser", is_flag=True, help="Only print the link.")
@click.option("--behind-proxy", is_flag=True, help="Leave the check of the host name to a proxy in front.")
def command(
    paths: tuple[str, ...], port: int, host: str | None, bind_all: bool, no_browser: bool, behind_proxy: bool
) -> None:
    """Show models, comparisons, recordings and training runs in a browser.

    A PATH is a file, a folder, file.py:name or hf:NAME. LAYERGLASS_TOKEN sets the token in the link.
    """
    gc.disable()  # Starting makes many objects and no garbage. `_serve` turns it on again.
    click.get_current_context().call_on_close(gc.enable)
    from layerglass.viewer.access import LOOPBACK
    from layerglass.viewer.server import ALL_INTERFACES, Viewer, workspace_of

    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's idle threads would spin while the browser starts.
    if host and bind_all:
        raise LayerglassError("--host and --bind_all both name an address; give one of them")
    with contextlib.redirect_stdout(sys.stderr):  # A model's own code may print, and the link must come first.
        workspace = workspace_of(paths)
    address = ALL_INTERFACES if bind_all else host or LOOPBACK
    viewer = Viewer(workspace, address, port, os.environ.get("LAYERGLASS_TOKEN"), behind_proxy)
    _serve(viewer, browser=not no_browser)


def show_until_stopped(*models: object, quiet_stdout: bool) -> None:
    """For another command's --view."""
    from layerglass.viewer.server import Viewer, workspace_of

    _serve(Viewer(workspace_of(models), token=os.environ.get("LAYERGLASS_TOKEN")), quiet_stdout=quiet_stdout)


def _serve(viewer: Viewer, browser: bool = True, quiet_stdout: bool = False) -> None:
    """Print the link, and go on until Ctrl+C."""
    sys.setswitchinterval(0.0005)  # The page is served while a model is being read.
    gc.set_threshold(_OBJECTS_PER_COLLECTION, 100, 100)
    with viewer, stop_signals() as received:
        click.echo(viewer.url, err=quiet_stdout)
        if browser:
            viewer._has_read(_QUICK_FAILURE)
            viewer.open_browser()
        while not viewer._has_read(_SIGNAL_POLL):
            if received:
                return
        gc.freeze()  # The first collection would visit every node, just as the page asks for them.
        gc.enable()
        click.echo("Press Ctrl+C to stop the viewer.", err=True)
        while not received:
            time.sleep(_SIGNAL_POLL)
