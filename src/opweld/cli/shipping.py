"""The commands that package ops, and explain why an extension does not load."""

import typer

commands = typer.Typer()
