"""The commands that start and build projects."""

from __future__ import annotations

import os
import shlex
from typing import Annotated, Any

import typer

from opweld.build import files, scaffold
from opweld.build.cache import cached_library
from opweld.build.project import find_project, is_library, read_specs
from opweld.build.toolchain import INCLUDE, PACKAGE
from opweld.cli.report import Json, reporting
from opweld.core import binding
from opweld.core.manifest import manifest_in_file
from opweld.spec.read import read_package
from opweld.spec.to_json import package_to_json

commands = typer.Typer()
_CMAKE = os.path.join(PACKAGE, "backend", "cmake")


@commands.command()
def new(
    name: Annotated[str, typer.Argument(help="The folder to make. It names the package.")],
    as_json: Json = False,
) -> None:
    """Start a working op project."""
    with reporting(as_json) as report:
        report.data["files"] = made = scaffold.create(name)
        report.lines += [f"wrote {path}" for path in made]
        report.lines.append(f"try it: python {shlex.quote(made[-1])}")


@commands.command()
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
    with reporting(as_json) as report:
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
        report.lines.append(f"built {written} ({_targets(stamp)})")


def _targets(stamp: dict[str, Any]) -> str:
    cuda = [f"CUDA {' '.join(stamp['cuda']['archs'])}"] if stamp.get("cuda") else []
    return ", ".join([*stamp["isas"], *cuda])


@commands.command()
def wheel(
    path: Annotated[str, typer.Argument(help="A project folder, a spec or a built library.")],
    output: Annotated[
        str, typer.Option("-o", "--output", metavar="FOLDER", help="Where to put the wheel.")
    ] = "dist",
    as_json: Json = False,
) -> None:
    """Build one wheel for every Python version and every host."""
    from opweld.backend import wheel

    with reporting(as_json) as report:
        built = wheel.build(path, output)
        report.data |= {"wheel": str(built.path), "module": built.module, "tag": built.tag}
        report.data |= {"stamp": built.stamp, "files": built.files, "notes": built.notes}
        report.lines.append(
            f"built {built.path} ({_targets(built.stamp)}), which gives `import {built.module}`"
        )
        report.lines += [f"note: {note}" for note in built.notes]


@commands.command()
def flags(
    cmake: Annotated[
        bool, typer.Option("--cmake", help="Print the folder for CMake's opweld_DIR instead.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Print the compiler flags for a C program that calls ops, quoted for a shell."""
    with reporting(as_json) as report:
        compiling = ["-I", INCLUDE]
        linking = [binding.RUNTIME, "-Xlinker", f"-rpath={binding.FOLDER}"]
        report.data |= {"compile": compiling, "link": linking, "cmake": _CMAKE}
        report.lines.append(_CMAKE if cmake else shlex.join(compiling + linking))
