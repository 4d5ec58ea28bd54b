"""The `opweld` command. Exit status: 0 fine, 1 found a problem, 2 could not run."""

from __future__ import annotations

import importlib
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from opweld._version import __version__

# A command starts sooner for importing only its own module.
_MODULES = {
    "projects": ("new", "build", "wheel", "flags"),
    "specs": ("check", "lock", "fmt", "inspect", "emit", "import"),
    "conformance": ("test",),
    "speed": ("bench", "tune"),
    "shipping": ("doctor",),
    "porting": ("port",),
    "trees": ("locate", "audit"),
}


class _Commands(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        return [name for names in _MODULES.values() for name in names]

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        wanted = [module for module, names in _MODULES.items() if cmd_name in names]
        for module in wanted or _MODULES:  # all, to suggest a near name
            plain = typer.Typer(rich_markup_mode=None)
            plain.add_typer(importlib.import_module(f"opweld.cli.{module}").commands)
            self.commands.update(typer.main.get_group(plain).commands)
        return self.commands.get(cmd_name)


app = typer.Typer(
    cls=_Commands,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"opweld {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Declare a tensor operator once, and run one library of kernels in every framework."""


def main() -> None:
    for stream in (sys.stdout, sys.stderr):  # a spec's text may not fit the terminal's encoding
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    app(prog_name="opweld")
