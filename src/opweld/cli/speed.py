"""The commands that time and tune ops."""

from __future__ import annotations

import ast
import dataclasses
import math
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer

from opweld._errors import SetupError
from opweld.cli.report import Json, Report, reporting

if TYPE_CHECKING:
    from opweld.verify.bench import Row
    from opweld.verify.bench_calls import Choice
    from opweld.verify.tune import Trial, Tuning

commands = typer.Typer()

Path = Annotated[
    str, typer.Argument(help="A project folder, a spec, a built library, or opweld.ops.")
]
Ops = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="Only this op. May be repeated.")
]
Dtypes = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="May be repeated. Default: float32.")
]
Sizes = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=SIZES", help="Sizes to try: N=64,1024 or x=4096x64,256x1024."),
]
Attrs = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=VALUE", help="An attribute. Repeat it to try several values."),
]
Elements = Annotated[
    list[int] | None,
    typer.Option(metavar="COUNT", help="Other sizes grow until a tensor has about this many."),
]
Seconds = Annotated[float, typer.Option(help="About how long to spend on each measurement.")]


@commands.command()
def bench(
    path: Path,
    op: Ops = None,
    dtype: Dtypes = None,
    size: Sizes = None,
    attr: Attrs = None,
    elements: Elements = None,
    seconds: Seconds = 0.1,
    plot: Annotated[
        str | None, typer.Option(metavar="FILE.svg", help="Also draw the times.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Time ops beside a copy of as many bytes, and beside their references."""
    from opweld.verify.bench import measure
    from opweld.verify.bench_calls import Target

    with reporting(as_json) as report:
        choice = _choice(op, dtype, size, attr, elements, seconds)
        if plot is not None:
            _check_plot(plot)
        target = Target(path)
        ops = target.ops(choice.ops, lambda op: not op.internal and not op.effect)
        if not ops:
            raise SetupError(f"{target.name} has no op to time; name one with --op")
        rows: list[Row] = []
        for series in target.series(ops, choice):
            _status(f"timing {series.name} {' '.join(series.key)}")
            with _surviving(report):
                for row in measure(series, choice):
                    rows.append(row)
        _status("")
        report.data |= {"isa": target.isa, "rows": [row._asdict() for row in rows]}
        report.lines += _bench_table(rows) if rows else []
        if plot is not None and rows:
            _write_plot(plot, f"{target.name} ({target.isa}): time of one call", rows)
            report.data["plot"] = plot
            report.lines.append(f"wrote {plot}")


@commands.command()
def tune(
    path: Path,
    op: Ops = None,
    dtype: Dtypes = None,
    size: Sizes = None,
    attr: Attrs = None,
    elements: Elements = None,
    seconds: Seconds = 0.2,
    tolerance: Annotated[
        float, typer.Option(help="The change allowed, as a share of a result's largest element.")
    ] = 0.0,
    clear: Annotated[bool, typer.Option("--clear", help="Only remove what is stored.")] = False,
    as_json: Json = False,
) -> None:
    """Find the fastest values of the tunable attributes, and store them for later calls."""
    from opweld.verify import tune_store
    from opweld.verify.bench_calls import ELEMENTS, Target
    from opweld.verify.tune import tune

    with reporting(as_json) as report:
        choice = _choice(op, dtype, size, attr, elements, seconds)
        if not 0 <= tolerance < 1:
            raise SetupError(f"tolerance must be at least 0 and below 1, got {tolerance}")
        target = Target(path)
        ops = target.ops(choice.ops, lambda op: any(attr.tunable for attr in op.attrs))
        plain = [f"{target.name}.{op.name}" for op in ops if not any(a.tunable for a in op.attrs)]
        if plain or not ops:
            raise SetupError(
                f"{plain[0] if plain else target.name} has no tunable attribute; "
                "mark one in the spec: attr tile : int = 32 tunable [16, 32, 64]"
            )
        if clear:
            report.data["removed"] = count = sum(tune_store.clear(target.name, op) for op in ops)
            report.lines.append(f"removed {count} {'entry' if count == 1 else 'entries'}")
            return
        report.data["tunings"] = []
        for series in target.series(ops, choice):
            with _surviving(report):
                for arguments in series.calls(choice.elements or [ELEMENTS]):
                    words = ["tuning", series.name, *series.key, series.describe(arguments)]
                    print(*words, file=sys.stderr, flush=True)
                    found = tune(series, arguments, seconds, tolerance, _show_trial)
                    report.data["tunings"].append(_plain(dataclasses.asdict(found)))
                    report.lines += _tuning_lines(found)
                    report.status = max(report.status, any(t.rejected for t in found.trials) + 0)


@contextmanager
def _surviving(report: Report) -> Iterator[None]:
    """One op's failure does not lose the others' times."""
    with report.catching():
        try:
            yield
        except MemoryError as error:
            raise SetupError(f"the call does not fit in memory: {error}") from None


# ---- Options ----


def _choice(
    ops: list[str] | None,
    dtypes: list[str] | None,
    sizes: list[str] | None,
    attrs: list[str] | None,
    elements: list[int] | None,
    seconds: float,
) -> Choice:
    from opweld.verify.bench_calls import Choice

    named = _by_name("--size", sizes, _shapes), _by_name("--attr", attrs, _values)
    return Choice(ops or (), dtypes or (), *named, elements or (), seconds)


def _by_name(
    option: str, given: list[str] | None, read: Callable[[str], list[Any]]
) -> dict[str, list[Any]]:
    values: dict[str, list[Any]] = {}
    for text in given or ():
        name, equals, value = (part.strip() for part in text.partition("="))
        if not (name and equals):
            raise SetupError(f"{option} must be NAME=VALUE, got {text!r}")
        values.setdefault(name, []).extend(read(value))
    return values


def _shapes(text: str) -> list[Any]:
    shapes = [re.split("[xX×]", shape) for shape in text.split(",")]
    if not all(re.fullmatch("[0-9]{1,18}", size.strip()) for shape in shapes for size in shape):
        raise SetupError(f"--size takes sizes such as 64,1024 or 4096x64, got {text!r}")
    return [list(map(int, shape)) for shape in shapes]


def _values(text: str) -> list[Any]:
    """A literal of Python or of the spec language, or else the text itself."""
    words = {"true": True, "false": False, "inf": math.inf, "-inf": -math.inf}
    try:
        return [words[text] if text in words else ast.literal_eval(text)]
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return [text]


# ---- Output ----


def _status(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)


def _bench_table(rows: Sequence[Row]) -> list[str]:
    from opweld.verify.bench_calls import duration

    cells = [["op", "dtypes", "call", "time", "GB/s", "÷ copy", "reference", "speed-up"]]
    for row in rows:
        reference = row.reference_seconds
        cells.append(
            [
                *(row.op, ",".join(row.dtypes), row.call, duration(row.seconds)),
                f"{row.bytes / row.seconds / 1e9:.2f}",
                f"{row.seconds / row.copy_seconds:.2f}",
                *((duration(reference), f"{reference / row.seconds:.1f}") if reference else "--"),
            ]
        )
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(f"{cell:{'<' if i < 3 else '>'}{widths[i]}}" for i, cell in enumerate(line))
        for line in cells
    ]


def _check_plot(path: str) -> None:
    if not path.lower().endswith(".svg"):
        raise SetupError(f"--plot writes SVG, so the name must end in .svg, got {path!r}")
    if not os.path.isdir(os.path.dirname(path) or "."):
        raise SetupError(f"cannot write {path}: its folder does not exist")


def _write_plot(path: str, title: str, rows: Sequence[Row]) -> None:
    from opweld.verify.bench_plot import plot

    drawn = plot(title, rows)
    try:
        with open(path, "wb") as file:
            file.write(drawn)
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}") from None


def _setting(setting: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={value!r}" for name, value in setting.items())


def _show_trial(done: int, total: int, trial: Trial) -> None:
    from opweld.verify.bench_calls import duration

    outcome = f"not allowed: {trial.refused}" if trial.refused else "rejected"
    outcome = outcome if trial.seconds is None else duration(trial.seconds)
    print(f"  {done}/{total}  {_setting(trial.setting)}: {outcome}", file=sys.stderr, flush=True)


def _tuning_lines(found: Tuning) -> list[str]:
    from opweld.verify.bench_calls import duration

    outcome = f"kept the defaults: {duration(found.seconds)}"
    if found.stored:
        outcome = (
            f"stored {_setting(found.stored)}: {duration(found.seconds)}, "
            f"{found.default_seconds / found.seconds:.2f}× as fast as the defaults"
        )
    rejected = [
        f"  rejected {_setting(t.setting)}: {t.rejected}" for t in found.trials if t.rejected
    ]
    return [f"{found.op} {found.call}", *rejected, f"  {outcome}", f"  for {found.shape_class}"]


def _plain(value: Any) -> Any:
    """JSON has no infinity."""
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
