"""The commands that read and rewrite specs."""

from __future__ import annotations

from typing import Annotated

import typer

from opweld._errors import SetupError
from opweld.build import files
from opweld.build.project import is_library, read_specs
from opweld.cli import render
from opweld.cli.report import Json, Paths, Report, reporting
from opweld.core import binding
from opweld.core.manifest import manifest_in_file
from opweld.emit.cpp_header import emit_header
from opweld.spec.format import format_file
from opweld.spec.read import read_package, read_packages
from opweld.spec.to_json import package_to_json

commands = typer.Typer()


@commands.command()
def check(paths: Paths, as_json: Json = False) -> None:
    """Check specs, and show every error in them."""
    with reporting(as_json) as report:
        report.data["packages"] = found = []
        for specs in _by_folder(paths, report):
            with report.catching():
                for package in read_packages(specs):
                    ops = [op.name for op in package.ops]
                    found.append({"package": package.name, "ops": ops})
                    report.lines.append(f"ok: package {package.name}: {', '.join(ops)}")


@commands.command()
def fmt(
    paths: Paths,
    only_check: Annotated[
        bool, typer.Option("--check", help="Change nothing; exit 1 if a file would change.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Format specs in place. Comments, encoding and line ends are kept."""
    with reporting(as_json) as report:
        report.data["changed"] = changed = []
        for path, data in (spec for specs in _by_folder(paths, report) for spec in specs):
            with report.catching():
                if (formatted := format_file(path, data)) == data:
                    continue
                if only_check:
                    report.status = max(report.status, 1)
                else:
                    files.replace_file(path, formatted)
                changed.append(path)
                report.lines.append(f"{'would format' if only_check else 'formatted'} {path}")


def _by_folder(paths: list[str], report: Report) -> list[list[tuple[str, bytes]]]:
    """Specs that lie together are checked together, since they may share a package."""
    folders: dict[str, dict[str, tuple[str, bytes]]] = {}
    for path in paths:
        with report.catching():
            for spec in read_specs(path):
                folder, name = files.locate(spec[0])
                folders.setdefault(folder, {})[name] = spec
    return [list(specs.values()) for specs in folders.values()]


@commands.command()
def inspect(
    thing: Annotated[str, typer.Argument(help="A spec, a project folder or a built library.")],
    header: Annotated[
        bool, typer.Option("--header", help="Print a spec's generated C++ header.")
    ] = False,
    kernels: Annotated[
        bool, typer.Option("--kernels", help="List a library's kernels. This loads it.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Show a spec or a library. A library is read, not run."""
    with reporting(as_json) as report:
        if is_library(thing) and header:
            raise SetupError("--header needs a spec, not a library")
        if is_library(thing):
            manifest = manifest_in_file(thing)
            report.data |= {"packages": [manifest["schema"]], "stamp": manifest["stamp"]}
            if kernels:
                report.data["kernels"] = binding.open_module(thing).kernels()
        elif kernels:
            raise SetupError("--kernels needs a library; make one with `opweld build`")
        elif header:
            report.data["header"] = emit_header(read_package(read_specs(thing)))
        else:
            report.data["packages"] = [package_to_json(p) for p in read_packages(read_specs(thing))]
        report.lines += render.inspection(report.data)
