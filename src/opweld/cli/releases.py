"""The commands that hold specs against what has been released."""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, NamedTuple

import typer

from opweld._errors import SetupError
from opweld.build import files
from opweld.build.project import read_specs
from opweld.cli.report import Json, Paths, Report, reporting
from opweld.spec import limits, lock
from opweld.spec import model as m
from opweld.spec.changes import Change
from opweld.spec.diagnostics import Diagnostic, InvalidSpec, printable
from opweld.spec.names import LOCK_FILE
from opweld.spec.read import declared_ops, read_lock, read_packages

Specs = list[tuple[str, bytes]]

commands = typer.Typer()


class _Folder(NamedTuple):
    packages: list[m.Package]
    path: str  # of its lock, which need not exist
    locked: lock.Lock
    elsewhere: set[tuple[str, str]]  # the ops of its specs that were not asked for


@commands.command()
def check(paths: Paths, as_json: Json = False) -> None:
    """Check specs, and that they break nothing that opweld.lock records as released."""
    with reporting(as_json) as report, _no_collections():
        report.data["packages"] = found = []
        for specs in by_folder(paths, report):
            with report.catching():
                folder = _read(specs, _read_lock(specs))
                _compare(folder, report)
                for package in folder.packages:
                    ops = [op.name for op in package.ops]
                    found.append({"package": package.name, "ops": ops})
                    report.lines.append(f"ok: package {package.name}: {', '.join(ops)}")


@commands.command("lock")
def record(
    paths: Paths,
    force: Annotated[
        bool, typer.Option("--force", help="Forget the releases that the specs would break.")
    ] = False,
    only_check: Annotated[
        bool, typer.Option("--check", help="Change nothing; exit 1 if the lock would change.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Record the specs as released, in opweld.lock beside them."""
    with reporting(as_json) as report, _no_collections():
        report.data["changed"] = changed = []
        for specs in by_folder(paths, report):
            with report.catching():
                folder = _read(specs, _read_lock(specs))
                if not force:
                    _compare(folder, report)
                elif folder.locked:  # the ops of a damaged spec nearby would pass for removed
                    read_packages(read_specs(os.path.dirname(folder.path) or "."))
                locked = lock.released(folder.locked, folder.packages, folder.elsewhere)
                text = lock.lock_to_text(locked)
                if folder.locked and text == lock.lock_to_text(folder.locked):
                    report.lines.append(f"{folder.path} is up to date")
                    continue
                read_lock(folder.path, text.encode())  # what is written must read back
                if only_check:
                    report.status = max(report.status, 1)
                else:
                    like = folder.path if os.path.exists(folder.path) else specs[0][0]
                    files.replace_file(folder.path, text.encode(), like)
                changed.append(folder.path)
                report.lines += _forgotten(folder.locked, locked)
                report.lines.append(f"{'would write' if only_check else 'wrote'} {folder.path}")


def by_folder(paths: list[str], report: Report) -> list[Specs]:
    """Specs that lie together are checked together. A lock stands for its folder."""
    folders: dict[str, dict[str, tuple[str, bytes]]] = {}
    for path in paths:
        with report.catching():
            is_lock = os.path.basename(path) == LOCK_FILE
            for spec in read_specs((os.path.dirname(path) or ".") if is_lock else path):
                folder, name = files.locate(spec[0])
                folders.setdefault(folder, {})[name] = spec
    return [list(specs.values()) for specs in folders.values()]


@contextmanager
def _no_collections() -> Iterator[None]:
    """A model has no cycles, and searching it for them makes large specs cost more per op."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _lock_path(specs: Specs) -> str:
    return os.path.join(os.path.dirname(specs[0][0]), LOCK_FILE)


def _read_lock(specs: Specs) -> lock.Lock:
    path = _lock_path(specs)
    if not os.path.lexists(path):
        return {}
    try:
        with open(path, "rb") as file:
            return read_lock(path, file.read(limits.LOCK_BYTES + 1))
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None


def _read(specs: Specs, locked: lock.Lock) -> _Folder:
    path, elsewhere = _lock_path(specs), set()
    if locked:
        given = {os.path.basename(name) for name, _ in specs}
        beside = read_specs(os.path.dirname(path) or ".")
        elsewhere = declared_ops(spec for spec in beside if os.path.basename(spec[0]) not in given)
    return _Folder(read_packages(specs), path, locked, elsewhere)


def _compare(folder: _Folder, report: Report) -> None:
    if not folder.locked:
        return
    changes = lock.breaking_changes(folder.locked, folder.packages, folder.elsewhere)
    report.data.setdefault("findings", []).extend(map(_entry, changes))
    if changes:
        raise InvalidSpec([Diagnostic(c.summary, c.span, c.fix) for c in changes])
    accepted = lock.accepted_changes(folder.locked, folder.packages)
    report.data.setdefault("accepted", []).extend(map(_entry, accepted))
    report.lines += [printable(f"note: with its new version, {c.summary}") for c in accepted]


def _entry(change: Change) -> dict[str, object]:
    place = Diagnostic(change.message, change.span, change.fix).to_json()
    return {"op": change.op, "rule": change.rule, "breaks": list(change.breaks), **place}


def _forgotten(before: lock.Lock, after: lock.Lock) -> list[str]:
    return [
        f"forgot version {old.version} of {package}.{name}"
        for (package, name), versions in before.items()
        for old in versions
        if not any(
            op.version == old.version and not lock.against([old], op)
            for op in after.get((package, name), ())
        )
    ]
