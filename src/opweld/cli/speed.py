"""The commands that time and tune ops."""

import typer

commands = typer.Typer()
