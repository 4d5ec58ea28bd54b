"""The command that moves a PyTorch extension to Paddle."""

import typer

commands = typer.Typer()
