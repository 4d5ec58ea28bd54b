"""The commands that read a framework's source."""

import typer

commands = typer.Typer()
