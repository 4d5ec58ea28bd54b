"""`opweld new`."""

from __future__ import annotations

import os
from pathlib import Path
from string import Template

from opweld._errors import SetupError
from opweld.emit.cpp_text import identifier
from opweld.spec import names

_TEMPLATES = Path(__file__).parent / "templates"


def create(folder: str) -> list[str]:
    """Writes a project, and returns its files; the last is a script that calls the op."""
    package = names.package_from_stem(os.path.basename(os.path.abspath(folder)))
    if problem := names.problem(package):
        raise SetupError(f"the folder names the package, but {problem[0]}: {problem[1]}")
    words = {"package": package, "namespace": identifier(package)}
    targets = {"spec": f"{package}.op", "kernel": f"{package}.cc", "example": "example.py"}
    try:
        os.makedirs(folder, exist_ok=True)
        if taken := [name for name in os.listdir(folder) if not name.startswith(".")]:
            raise SetupError(f"{folder} is not empty: it has {min(taken)}")
        for template, name in targets.items():
            text = Template((_TEMPLATES / f"{template}.txt").read_text()).substitute(words)
            Path(folder, name).write_text(text)
    except OSError as error:
        raise SetupError(f"cannot write {folder}: {error.strerror}") from None
    return [os.path.join(folder, name) for name in targets.values()]
