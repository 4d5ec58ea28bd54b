"""One adapter per host. An adapter knows its host and reads schemas; it knows no op."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol, cast

from opweld._errors import DispatchError
from opweld.core.package import LoadedPackage

if TYPE_CHECKING:
    from opweld.core.marshal import Memory

# A host is told from a tensor's classes and never from sys.modules, where a proxy may stand in.
_BASE_CLASSES = {
    ("numpy", "ndarray"): "numpy",
    ("numpy", "generic"): "numpy",
    ("torch", "Tensor"): "torch",
}
_HOSTS = tuple(dict.fromkeys(_BASE_CLASSES.values()))
TENSOR_KINDS = "a NumPy array or a torch tensor"


class Adapter(Protocol):
    def register(self, package: LoadedPackage, *args: Any) -> None:
        """Makes the package's ops native in the host. May be called many times."""

    def on_load(self, package: LoadedPackage) -> None:
        """Called on every load, so that what the host has registered follows edits."""

    def callers(self, package: LoadedPackage, op: dict[str, Any]) -> tuple[Callable[..., Any], ...]:
        """call(*args) and into(outs, args), where args are all the inputs and attributes."""

    def normalise(self, package: LoadedPackage, op: str, args: Sequence[Any]) -> list[Any]:
        """The arguments as plain tensors and plain values, or a ValidationError."""

    def computing(self) -> AbstractContextManager[Any]:
        """Around a Python kernel: turns off whatever would make it more than plain arithmetic."""

    def memory_of(self, tensor: Any) -> Memory: ...

    def view(self, memory: Memory, writable: bool) -> Any:
        """A tensor over memory that it does not own."""


def adapter(host: str) -> Adapter:
    if host not in _HOSTS:
        raise DispatchError(f"there is no host {host!r}; the hosts are {', '.join(_HOSTS)}")
    try:
        return cast(Adapter, importlib.import_module(f"{__name__}.{host}"))
    except ModuleNotFoundError as error:
        if error.name != host:
            raise
        raise DispatchError(f"{host} is not installed") from None


def adapters_in_use() -> list[Adapter]:
    return [adapter(host) for host in _HOSTS if f"{__name__}.{host}" in sys.modules]


def owner_of(kind: type) -> str | None:
    keys = ((base.__module__, base.__name__) for base in kind.__mro__)
    return next((_BASE_CLASSES[key] for key in keys if key in _BASE_CLASSES), None)
