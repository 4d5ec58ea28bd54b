"""Where the compiler and opweld's own files are, found without running anything."""

from __future__ import annotations

import os

from opweld._errors import SetupError

PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
INCLUDE = os.path.join(PACKAGE, "include")


def find_program(name: str) -> str | None:
    folders = [""] if os.sep in name else os.get_exec_path()
    paths = (os.path.abspath(os.path.join(folder, name)) for folder in folders)
    return next((p for p in paths if os.path.isfile(p) and os.access(p, os.X_OK)), None)


def compiler_command() -> list[str]:
    """$CXX, which may hold arguments or a launcher, or else the first compiler on the path."""
    chosen = os.environ.get("CXX", "").strip()
    if not chosen:
        for name in ("c++", "g++", "clang++"):
            if path := find_program(name):
                return [path]
        raise SetupError("no C++ compiler was found; install g++ or clang++, or set CXX")
    if path := find_program(chosen):
        return [path]
    import shlex

    try:
        program, *arguments = shlex.split(chosen)
    except ValueError as error:
        raise SetupError(f"CXX is {chosen!r}: {error}") from None
    if path := find_program(program):
        return [path, *arguments]
    raise SetupError(f"CXX is {chosen!r}, but there is no such program")
