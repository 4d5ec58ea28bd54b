"""The command that looks for bugs in kernels."""

import typer

commands = typer.Typer()
