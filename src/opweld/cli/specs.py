"""The commands that read and rewrite specs."""

from __future__ import annotations

import enum
import json
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated

import typer

from opweld._errors import SetupError, SpecError
from opweld.build import files
from opweld.build.project import is_library, read_specs
from opweld.cli import importing, releases, render
from opweld.cli.blobs import inspect_blob
from opweld.cli.report import Json, Paths, Report, reporting
from opweld.core import binding
from opweld.core.manifest import manifest_in_file
from opweld.emit.cpp_header import emit_header
from opweld.emit.json_schema import emit_json_schema
from opweld.emit.markdown import emit_markdown
from opweld.emit.proto import emit_proto
from opweld.emit.spec_schema import emit_spec_schema
from opweld.emit.stubs import emit_stubs
from opweld.spec import model as m
from opweld.spec.diagnostics import printable
from opweld.spec.format import format_file
from opweld.spec.importers.draft import spec_text
from opweld.spec.read import read_package, read_packages, read_schema
from opweld.spec.to_json import package_to_json

Output = Annotated[
    str | None, typer.Option("-o", "--output", metavar="FILE", help="Default: print it.")
]

commands = typer.Typer()
commands.add_typer(releases.commands)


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
        for path, data in (spec for specs in releases.by_folder(paths, report) for spec in specs):
            with report.catching():
                if (formatted := format_file(path, data)) == data:
                    continue
                if only_check:
                    report.status = max(report.status, 1)
                else:
                    files.replace_file(path, formatted)
                changed.append(path)
                report.lines.append(f"{'would format' if only_check else 'formatted'} {path}")


@commands.command()
def inspect(
    thing: Annotated[
        str, typer.Argument(help="A spec, a project folder, a built library, or stored attributes.")
    ],
    spec: Annotated[
        str | None,
        typer.Option(
            metavar="PATH", help="Read THING as stored attributes of this spec or library."
        ),
    ] = None,
    op: Annotated[
        str | None, typer.Option(metavar="NAME", help="Whose attributes, if there are several ops.")
    ] = None,
    header: Annotated[
        bool, typer.Option("--header", help="Print a spec's generated C++ header.")
    ] = False,
    kernels: Annotated[
        bool, typer.Option("--kernels", help="List a library's kernels. This loads it.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Show a spec, a library or stored attributes. A library is read, not run."""
    with reporting(as_json) as report:
        if spec and not (header or kernels):
            return inspect_blob(thing, spec, op, report)
        if spec or op:
            raise SetupError(
                "show stored attributes with: opweld inspect FILE --spec PATH [--op NAME]"
            )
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


class Kind(enum.StrEnum):
    stubs = "stubs"
    markdown = "markdown"
    proto = "proto"
    schema = "schema"
    spec_schema = "spec-schema"


_EMITTERS: dict[Kind, Callable[[m.Package], str]] = {
    Kind.stubs: emit_stubs,
    Kind.markdown: emit_markdown,
    Kind.proto: emit_proto,
    Kind.schema: lambda package: json.dumps(emit_json_schema(package), indent=2) + "\n",
}


@commands.command()
def emit(
    kind: Annotated[Kind, typer.Argument(help="What to write.", show_default=False)],
    path: Annotated[
        str | None, typer.Argument(help="A spec, a project folder or a built library.")
    ] = None,
    output: Output = None,
    as_json: Json = False,
) -> None:
    """Write .pyi stubs, a Markdown page, or the .proto or JSON Schema of stored attributes.

    spec-schema takes no PATH: it is the JSON Schema of specs themselves.
    """
    with reporting(as_json) as report:
        if (kind is Kind.spec_schema) != (path is None):
            raise SetupError(f"{kind} takes no PATH" if path else f"{kind} needs a PATH")
        if path is None:
            text = json.dumps(emit_spec_schema(), indent=2) + "\n"
        elif is_library(path):
            text = _EMITTERS[kind](read_schema(path, manifest_in_file(path)["schema"]))
        else:
            text = _EMITTERS[kind](read_package(read_specs(path)))
        if output and os.path.isfile(output) and not _is_generated(output):
            raise SetupError(f"{output} exists and opweld did not write it, so it was left alone")
        _deliver(text, output, report)


@commands.command("import")
def import_(
    source: Annotated[
        str,
        typer.Argument(
            help="A torch schema, or a file of them; onnx:NAME[@OPSET]; or an msopgen JSON file."
        ),
    ],
    package: Annotated[str | None, typer.Option(metavar="NAME", help="The package's name.")] = None,
    output: Output = None,
    as_json: Json = False,
) -> None:
    """Start a spec from another system's schema. Comments in it say what could not be carried."""
    with reporting(as_json) as report:
        if package is not None:
            importing.check_package_name(package)
        if output and os.path.lexists(output):
            raise SetupError(f"{output} exists, so it was left alone")
        name, results = importing.import_source(source)
        report.data["ops"] = [
            {"source": r.source, "converted": bool(r.op), "lost": r.lost, "notes": r.notes}
            for r in results
        ]
        report.errors += [
            SpecError(printable(f"cannot convert {r.source}: {r.refusal}"))
            for r in results
            if not r.op
        ]
        report.status = int(bool(report.errors))
        if not results:
            raise SpecError(f"{source} holds no schema")
        if converted := [result for result in results if result.op]:
            _deliver(spec_text(package or name, converted), output, report)
        if converted and output:
            report.lines += [printable(f"{r.source}: lost {x}") for r in converted for x in r.lost]
            report.lines.append(f"converted {len(converted)} of {len(results)}; see its comments")


def _is_generated(path: str) -> bool:
    with suppress(OSError), open(path, "rb") as file:
        start = file.read(200)
        return not start or b"Generated by opweld" in start
    return False


def _deliver(text: str, output: str | None, report: Report) -> None:
    if output is None:
        report.data["text"] = text
        report.lines.append(text.rstrip("\n"))
        return
    try:
        with open(output, "a"):  # a new file gets the usual permissions
            pass
    except OSError as error:
        raise SetupError(f"cannot write {output}: {error.strerror}") from None
    if not os.path.isfile(output):
        raise SetupError(f"{output} is not a plain file; leave out -o to print the text")
    files.replace_file(output, text.encode())
    report.data["file"] = output
    report.lines.append(f"wrote {output}")
