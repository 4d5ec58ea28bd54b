"""The `opweld` command. Exit status: 0 fine, 1 found a problem, 2 could not run."""

from __future__ import annotations

import json
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from opweld._errors import Error, SetupError
from opweld._version import __version__
from opweld.build import files, scaffold
from opweld.build.cache import cached_library
from opweld.build.project import find_project, is_library, read_specs
from opweld.build.toolchain import INCLUDE
from opweld.cli import render
from opweld.core import binding
from opweld.core.manifest import manifest_in_file
from opweld.emit.cpp_header import emit_header
from opweld.spec.diagnostics import InvalidSpec
from opweld.spec.format import format_file
from opweld.spec.read import read_package, read_packages
from opweld.spec.to_json import package_to_json

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Paths = Annotated[
    list[str], typer.Argument(metavar="PATH...", help="Spec files, or folders of them.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]


class _Report:
    """What a command found: text for people, data for --json, and errors for both."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.data: dict[str, Any] = {}
        self.errors: list[Error] = []
        self.status = 0

    @contextmanager
    def catching(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self.errors.append(error)
            self.status = max(self.status, 2 if isinstance(error, SetupError) else 1)


@contextmanager
def _reporting(as_json: bool) -> Iterator[_Report]:
    report = _Report()
    with report.catching():
        yield report
    if as_json:
        errors = [entry for error in report.errors for entry in render.error_entries(error)]
        print(json.dumps({"ok": report.status == 0, **report.data, "errors": errors}, indent=2))
    else:
        for line in report.lines:
            print(line)
        for error in report.errors:
            print(error if isinstance(error, InvalidSpec) else f"error: {error}", file=sys.stderr)
    raise typer.Exit(report.status)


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


@app.command()
def new(
    name: Annotated[str, typer.Argument(help="The folder to make. It names the package.")],
    as_json: Json = False,
) -> None:
    """Start a working op project."""
    with _reporting(as_json) as report:
        report.data["files"] = made = scaffold.create(name)
        report.lines += [f"wrote {path}" for path in made]
        report.lines.append(f"try it: python {shlex.quote(made[-1])}")


@app.command()
def check(paths: Paths, as_json: Json = False) -> None:
    """Check specs, and show every error in them."""
    with _reporting(as_json) as report:
        report.data["packages"] = found = []
        for specs in _by_folder(paths, report):
            with report.catching():
                for package in read_packages(specs):
                    ops = [op.name for op in package.ops]
                    found.append({"package": package.name, "ops": ops})
                    report.lines.append(f"ok: package {package.name}: {', '.join(ops)}")


@app.command()
def fmt(
    paths: Paths,
    only_check: Annotated[
        bool, typer.Option("--check", help="Change nothing; exit 1 if a file would change.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Format specs in place. Comments, encoding and line ends are kept."""
    with _reporting(as_json) as report:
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


def _by_folder(paths: list[str], report: _Report) -> list[list[tuple[str, bytes]]]:
    """Specs that lie together are checked together, since they may share a package."""
    folders: dict[str, dict[str, tuple[str, bytes]]] = {}
    for path in paths:
        with report.catching():
            for spec in read_specs(path):
                folder, name = files.locate(spec[0])
                folders.setdefault(folder, {})[name] = spec
    return [list(specs.values()) for specs in folders.values()]


@app.command()
def build(
    path: Annotated[
        str, typer.Argument(help="A project folder, or a spec with sources beside it.")
    ],
    output: Annotated[
        str | None,
        typer.Option("-o", "--output", metavar="FILE", help="Default: lib<package>.so, here."),
    ] = None,
    extends: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="The spec or library whose ops these kernels are for."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Build a library that runs on every CPU of this kind."""
    with _reporting(as_json) as report:
        schema = None
        if extends and is_library(extends):
            schema = manifest_in_file(extends)["schema"]
        elif extends:
            schema = package_to_json(read_package(read_specs(extends)))
        built = cached_library(find_project(path, schema), None)
        stamp = manifest_in_file(built)["stamp"]
        if binding.runs_here(stamp["target"]):
            binding.open_module(built)  # finds what only the whole library shows, such as a clash
        written = files.copy_library(built, output)
        report.data |= {"library": written, "stamp": stamp}
        report.lines.append(f"built {written} ({', '.join(stamp['isas'])})")


@app.command()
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
    with _reporting(as_json) as report:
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


@app.command()
def flags(as_json: Json = False) -> None:
    """Print the compiler flags for a C program that calls ops, quoted for a shell."""
    with _reporting(as_json) as report:
        compiling = ["-I", INCLUDE]
        linking = [binding.RUNTIME, "-Xlinker", f"-rpath={binding.FOLDER}"]
        report.data |= {"compile": compiling, "link": linking}
        report.lines.append(shlex.join(compiling + linking))


def main() -> None:
    for stream in (sys.stdout, sys.stderr):  # a spec's text may not fit the terminal's encoding
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    app(prog_name="opweld")
