"""The `layerglass` command. Each subcommand imports what it needs when it runs, so that `--help` is quick."""

from __future__ import annotations

import importlib
import io
import pkgutil
import sys
from typing import Any

import click

from layerglass.base.errors import LayerglassError
from layerglass.base.limits import lack_of_memory
from layerglass.base.printing import printable
from layerglass.cli._options import examples


class _Commands(click.Group):
    """Each public module of this package holds one subcommand, as `command`."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_"))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        return importlib.import_module(f"{__name__}.{cmd_name}").command

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):  # On Windows a pipe has a code page, which lacks most letters.
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            # click would exit with 1, which scripts read as "diverged".
            click.echo("layerglass: interrupted", err=True)
            ctx.exit(130)
        except (click.ClickException, click.Abort, click.exceptions.Exit, BrokenPipeError):
            raise
        except Exception as error:  # So would Python.
            if cause := lack_of_memory(error):
                error.__traceback__ = None  # Frees what the failed command held.
                message = f"out of memory ({cause}); allow the process more, or use a smaller model or input"
            elif isinstance(error, LayerglassError):
                message = " ".join(str(error).splitlines())
            else:
                sys.excepthook(type(error), error, error.__traceback__)
                message = "that is a bug in layerglass; please report it with the lines above"
            click.echo(f"layerglass: {printable(message)}", err=True)
            ctx.exit(2)


_EXAMPLES = examples("diff model.onnx model_int8.onnx", "view model.onnx", "diff --help")


@click.group(cls=_Commands, epilog=_EXAMPLES, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="layerglass")
def main() -> None:
    """See inside a neural network and name the layer at fault."""
