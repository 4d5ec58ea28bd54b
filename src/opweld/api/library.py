"""Loading a library of ops."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collections.abc import Callable

    from opweld.core.package import LoadedPackage

_loaded: dict[tuple[int, str], Library] = {}


class Library:
    """The ops of one package, as functions: op `RmsNorm` is `lib.rms_norm`. Made by `load`."""

    __module__ = "opweld"

    def __init__(self, package: LoadedPackage) -> None:
        from opweld.api.function import make_function

        self._package = package
        self._names = []
        self.__doc__ = package.schema.get("doc") or f"The ops of package {package.name}."
        for op in package.schema["ops"]:
            if not op.get("internal"):
                function = make_function(package, op)
                setattr(self, function.__name__, function)
                self._names.append(function.__name__)

    def register(self, host: str, *args: Any) -> None:
        """Makes the ops native in a host: with "torch", `torch.ops.<package>.<op>`.

        The first call with one of the host's tensors does this too.
        """
        from opweld import hosts

        hosts.adapter(host).register(self._package, *args)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        message = f"{self._package.name} has no op '{name}'; it has {', '.join(self._names)}"
        raise AttributeError(message, name=name, obj=self)

    def __reduce__(self) -> tuple[Any, ...]:
        return load, (self._package.origin,)

    def __repr__(self) -> str:
        package = self._package
        return f"<opweld.Library {package.name} ({package.module.isa}): {', '.join(self._names)}>"


def load(path: str | os.PathLike[str]) -> Library:
    """Loads a project folder, a spec with its sources beside it, or a built library.

    A project is compiled for this CPU and cached. After an edit, loading it again gives the new ops.
    """
    from opweld import hosts
    from opweld.build.cache import cached_library
    from opweld.build.project import find_project, is_library
    from opweld.core.binding import cpu_isa, open_module
    from opweld.core.package import LoadedPackage

    path = os.fsdecode(path)
    built = path if is_library(path) else cached_library(find_project(path), cpu_isa())
    module = open_module(os.path.abspath(built))
    key = (module.handle, os.path.abspath(path))
    library = _loaded.get(key) or Library(LoadedPackage(module, key[1]))
    for adapter in hosts.adapters_in_use():
        adapter.on_load(library._package)
    return _loaded.setdefault(key, library)
