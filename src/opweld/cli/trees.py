"""The commands that read a framework's source."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Annotated

import typer

from opweld.cli.report import Json, Report, reporting
from opweld.spec.diagnostics import printable

if TYPE_CHECKING:
    from opweld.locate.tree import Tree

commands = typer.Typer()

_Everything = Annotated[bool, typer.Option("--all", help="Shorten no list.")]
_MOST_SKIPPED = 5
_QUICK = 200  # files: reading fewer needs no progress bar


@commands.command()
def locate(
    op: Annotated[str, typer.Argument(help="Such as sin, aten::add.Tensor or paddle.mm.")],
    tree: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="A source tree. Default: ask the installed frameworks."),
    ] = None,
    everything: _Everything = False,
    as_json: Json = False,
) -> None:
    """Follow an op from its Python API to its kernels, gradient and tests."""
    from opweld.locate import names, text

    with reporting(as_json) as report:
        report.data |= {"format": 1, "ops": [], "suggestions": []}
        try:
            if tree is None:
                from opweld.locate import installed

                report.data["ops"], failures = installed.locate(op)
                blocks = list(map(installed.lines, report.data["ops"]))
                report.errors += failures
                report.status = 2 * bool(failures)
            else:
                with _opened(tree, report, everything, as_json) as opened:
                    traces = opened.locate(op)
                report.data["ops"] = [trace.to_json() for trace in traces]
                blocks = [text.trace_lines(trace, everything) for trace in traces]
        except names.UnknownOp as error:
            report.data["suggestions"] = error.suggestions
            raise
        report.lines += [line for block in blocks for line in ("", *block)][1:]


@commands.command()
def audit(
    tree: Annotated[str, typer.Argument(metavar="DIR", help="A source tree.")],
    html: Annotated[
        str | None, typer.Option(metavar="FILE", help="Also write the report as one page.")
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="CHECK", help="Run this check alone. Repeatable.")
    ] = None,
    layers: Annotated[
        str | None,
        typer.Option(
            metavar="A,B,...", help="Folders, lowest first. None may include a later one."
        ),
    ] = None,
    matrix: Annotated[
        bool, typer.Option("--matrix", help="Print the dtypes of each op and backend.")
    ] = False,
    everything: _Everything = False,
    as_json: Json = False,
) -> None:
    """Report a tree's kernels, and what is missing, doubled or misplaced. Exit 1 on a finding."""
    from opweld.locate.audit import page, run, table

    with reporting(as_json) as report:
        checks = run.chosen_checks(only)
        if html is not None:
            page.check_target(html)
        with _opened(tree, report, everything, as_json, is_audit=True) as opened:
            result = run.audit(opened, checks, None if layers is None else layers.split(","))
        report.data |= result.to_json()
        report.lines += table.lines(result, matrix, everything)
        report.status = int(any(result.findings.values()))
        if html is not None:
            page.write(result, html)
            report.lines += ["", printable(f"wrote {html}")]


@contextmanager
def _opened(
    folder: str, report: Report, everything: bool, as_json: bool, is_audit: bool = False
) -> Iterator[Tree]:
    from opweld.locate.index import open_index
    from opweld.locate.tree import Tree

    with open_index(folder, _progress) as index:
        skipped = index.skipped
        report.data |= {"tree": index.root, "skipped": [entry._asdict() for entry in skipped]}
        # A query that had nothing new to read only says how many there are.
        most = len(skipped) if everything else _MOST_SKIPPED * bool(index.files_read or is_audit)
        shown = [] if as_json else skipped[:most]
        for entry in shown:
            print(printable(f"skipped {entry.file}: {entry.reason}"), file=sys.stderr)
        if not as_json and len(shown) < len(skipped):
            print(f"skipped {len(skipped)} in all (--all shows them)", file=sys.stderr)
        yield Tree(index)


def _progress(paths: list[str]) -> AbstractContextManager[Iterable[str]]:
    if len(paths) < _QUICK:
        return nullcontext(paths)
    label = f"indexing {len(paths)} files"
    return typer.progressbar(paths, label=label, file=sys.stderr, update_min_steps=20)
