"""The gaps in setup scripts and requirement lists."""

from __future__ import annotations

import ast
import re
import tomllib
from collections.abc import Iterator
from typing import Any

from opweld.port.model import Gap, Layer
from opweld.port.python import Module, dotted
from opweld.port.repo import Repo

ADAPTER = "build adapter"
_TORCH = r"torch(?![\w.-])[^\"'#\r\n]*"
_DOWNLOADS = re.compile(r"(urlretrieve|urlopen|requests\.get|httpx\.get)$")
_PULLS_TORCH = "It would install torch."


def project_name(repo: Repo, setup: Module | None) -> str:
    """A name for the bridges' package that does not depend on what the clone is called."""
    names = [folder.rpartition("/")[2] for folder in repo.packages]
    for called, call in setup.calls() if setup else ():
        values = [k.value for k in call.keywords if k.arg == "name" and called.endswith("setup")]
        names += [str(value.value) for value in values if isinstance(value, ast.Constant)]
    return re.sub(r"\W", "_", [*names, repo.root.name][0], flags=re.ASCII).strip("_").lower()


def _downloads(node: ast.AST, setup: Module) -> list[ast.Call]:
    calls = [inner for inner in ast.walk(node) if isinstance(inner, ast.Call)]
    return [c for c in calls if _DOWNLOADS.search(setup.resolve(c.func) or dotted(c.func)[-1])]


def setup_gaps(setup: Module) -> Iterator[Gap]:
    def gap(node: Any, name: str, what: str, bridge: str | None, silent: bool = False) -> Gap:
        return Gap(setup.path, node.lineno, Layer.BUILD, name, what, bridge, silent)

    in_wheel_command = []
    for node in setup.nodes:
        if isinstance(node, ast.ClassDef) and any(
            "bdist_wheel" in setup.resolve(b) for b in node.bases
        ):
            in_wheel_command += _downloads(node, setup)
        if isinstance(node, (ast.List, ast.Tuple)):
            for item in node.elts:
                if isinstance(item, ast.Constant) and re.fullmatch(_TORCH, str(item.value)):
                    yield gap(item, "install_requires", _PULLS_TORCH, ADAPTER)
    for call in _downloads(setup.tree, setup):
        if call in in_wheel_command:
            what = "bdist_wheel fetches a wheel that was built for torch. The bridge always builds."
            yield gap(call, "wheel download", what, ADAPTER, silent=True)
        else:
            yield gap(
                call, "download", "Check that what this fetches is not built for torch.", None, True
            )


def without_torch(path: str, data: bytes, paddle: str) -> bytes:
    """pyproject.toml or requirements.txt, with the requirements on torch turned into Paddle's."""
    text = data.decode("utf-8", "surrogateescape")
    if not path.endswith(".toml"):
        text = re.sub(r"(?m)^(\ufeff?)torch(?![\w.-])([^#\r\n]*[^#\s])?", rf"\g<1>{paddle}", text)
        return text.encode("utf-8", "surrogateescape")
    for match in reversed(list(re.finditer(rf"""(?<=["']){_TORCH}(?=["'])""", text))):
        edited = text[: match.start()] + paddle + text[match.end() :]
        if _requirements(edited) != _requirements(text):
            text = edited
    return text.encode("utf-8", "surrogateescape")


def _requirements(text: str) -> list[Any]:
    tables = tomllib.loads(text.removeprefix("\ufeff"))
    return [
        tables.get("build-system", {}).get("requires"),
        tables.get("project", {}).get("dependencies"),
    ]


def other_gaps(repo: Repo, paddle: str) -> Iterator[Gap]:
    for path in repo.files:
        if path in ("pyproject.toml", "requirements.txt"):
            data = repo.read(path)
            try:
                edited = without_torch(path, data, paddle)
            except tomllib.TOMLDecodeError as error:
                yield Gap(path, 1, Layer.BUILD, "unreadable", f"It is not TOML: {error}", None)
                continue
            for index, (old, new) in enumerate(
                zip(data.split(b"\n"), edited.split(b"\n"), strict=True)
            ):
                if old != new:
                    yield Gap(path, index + 1, Layer.BUILD, "requirement", _PULLS_TORCH, "edit")
        elif path.endswith("CMakeLists.txt") and "setup.py" not in repo.files:
            for index, line in enumerate(repo.read(path).splitlines()):
                if re.search(rb"find_package\s*\(\s*Torch", line):
                    what = "Only setuptools builds are bridged."
                    yield Gap(path, index + 1, Layer.BUILD, "find_package(Torch)", what, None)
