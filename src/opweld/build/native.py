"""Builds opweld's own native code: the core, the host adapters and the built-in ops."""

from __future__ import annotations

import sysconfig
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from opweld._version import __version__
from opweld.build import isa
from opweld.build.compiler import Compiler, in_parallel
from opweld.build.library import build_library
from opweld.build.project import find_project
from opweld.build.toolchain import PACKAGE
from opweld.spec.read import read_package

_SOURCE = Path(PACKAGE)
_FLAGS = ("-O2", "-Wall", "-Wextra", "-pthread")


def build_all(numpy_include: str, destination: Path) -> list[Path]:
    """Lays the libraries out under `destination` as they lie in the package."""
    core = build_core(destination)
    to_core = [str(core), "-Wl,-rpath,$ORIGIN/../../core"]
    python = ["-isystem", sysconfig.get_path("include"), "-isystem", numpy_include]
    return [
        core,
        _build(destination, "hosts/numpy/_adapter.abi3.so", "adapter.cc", python, to_core),
        _build(destination, "hosts/torch/libopweld_torch.so", "boxed.cc", [], to_core),
        _build(destination, "hosts/torch/_direct.abi3.so", "direct.cc", python, to_core),
        build_ops(destination),
    ]


def build_core(destination: Path) -> Path:
    return _build(destination, "core/libopweld.so", "*.cc", [], ["-Wl,-soname,libopweld.so"])


def build_ops(destination: Path) -> Path:
    project = find_project(str(_SOURCE / "ops"))
    with _scratch_beside(destination / "ops") as work:
        Path(work, "objects").mkdir()
        library, _ = build_library(
            project, read_package(project.specs), None, Path(work), __version__
        )
        return library.replace(destination / "ops" / library.name)


def _build(
    destination: Path, name: str, pattern: str, flags: Sequence[str], link_flags: Sequence[str]
) -> Path:
    """One library from the sources that match `pattern` in the folder that it belongs to."""
    output = destination / name
    sources = sorted((_SOURCE / name).parent.glob(pattern))
    compiler = Compiler(PACKAGE)
    flags = [*_FLAGS, *isa.FLAGS[compiler.isas[-1]], *flags]
    with _scratch_beside(output.parent) as work:
        objects = {str(source): f"{work}/{source.stem}.o" for source in sources}
        in_parallel([partial(compiler.compile, *pair, flags) for pair in objects.items()])
        exports, linked = Path(work, "exports"), Path(work, output.name)
        exports.write_text("{ global: opweld_*; PyInit_*; local: *; };\n")
        link_flags = ["-pthread", "-Xlinker", f"--version-script={exports}", *link_flags, "-ldl"]
        compiler.link(list(objects.values()), str(linked), link_flags)
        return linked.replace(output)


def _scratch_beside(folder: Path) -> tempfile.TemporaryDirectory[str]:
    """Results are renamed into place, which leaves a running process its old copy."""
    folder.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(prefix=".building-", dir=folder)


if __name__ == "__main__":  # `make` rebuilds a checkout in place with this
    import numpy as np

    build_all(np.get_include(), _SOURCE)
