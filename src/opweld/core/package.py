"""A loaded library, as the hosts see it."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from opweld.core.binding import Module

if TYPE_CHECKING:
    from opweld.spec import model as m


_by_function: dict[int, tuple[LoadedPackage, str]] = {}


class LoadedPackage:
    def __init__(self, module: Module, origin: str) -> None:
        self.module = module
        self.origin = origin  # what the user loaded: a folder, a spec or a library
        self.schema: dict[str, Any] = module.manifest["schema"]
        self.name: str = self.schema["package"]
        for op in self.schema["ops"]:
            _by_function[module.function(op["op_type"])] = self, op["op_type"]

    @functools.cached_property
    def ops(self) -> dict[str, m.Op]:
        """The model. It is read on first use, since a plain NumPy call needs no parser."""
        from opweld.spec.read import read_schema

        package = read_schema(self.module.path, self.schema)
        return {op.name: op for op in package.ops}


def op_of_function(function: int) -> tuple[str, m.Op] | None:
    """The full name and the model behind one of the core's handles, if Python has loaded it."""
    if function not in _by_function:
        return None
    package, name = _by_function[function]
    return f"{package.name}.{name}", package.ops[name]
