"""An op as a Python function, made from the library's schema.

It is generated source and not a callable object: that gives it a real signature, costs less per
call, and is something that `torch.compile` can trace.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from opweld import hosts
from opweld._errors import BuildError, ValidationError
from opweld.core.package import LoadedPackage
from opweld.spec import names

_TEMPLATE = """\
def {name}({parameters}):
    if _type({probe}) is _ndarray:
        return _numpy({arguments})
    return _route({arguments})
"""


def make_function(package: LoadedPackage, op: dict[str, Any]) -> Callable[..., Any]:
    name = names.snake_case(op["op_type"])
    inputs, attrs = op["inputs"], op.get("attrs", [])
    arguments = [param["name"] for param in (*inputs, *attrs)]
    if any(map(names.problem, (name, *arguments))):
        raise BuildError(f"cannot load {package.module.path}: its schema is damaged")

    required = [i for i, tensor in enumerate(inputs) if not tensor["type"].endswith("?")]
    defaults: dict[str, Any] = {tensor["name"]: None for tensor in inputs[required[-1] + 1 :]}
    defaults |= {a["name"]: _default(a["default"], a["type"]) for a in attrs if "default" in a}
    parameters: list[str] = []
    for argument in arguments:
        if argument not in defaults and "=" in "".join(parameters) and "*" not in parameters:
            parameters.append("*")
        parameters.append(argument + f"=_defaults['{argument}']" * (argument in defaults))

    route, callers = _router(package, op, required[0])
    scope = {
        "_type": type,
        "_ndarray": np.ndarray,
        "_numpy": callers["numpy"],
        "_route": route,
        "_defaults": defaults,
    }
    source = _TEMPLATE.format(
        name=name,
        parameters=", ".join(parameters),
        probe=arguments[required[0]],
        arguments=", ".join(arguments),
    )
    made: dict[str, Callable[..., Any]] = {}
    exec(compile(source, f"<opweld {package.name}.{name}>", "exec"), scope, made)
    made[name].__doc__ = _docstring(op)
    made[name].__module__ = package.name
    return made[name]


def _router(
    package: LoadedPackage, op: dict[str, Any], probe: int
) -> tuple[Callable[..., Any], dict[str, Callable[..., Any]]]:
    """Sends a call to the host that its first required tensor belongs to."""
    name, declared = op["op_type"], op["inputs"][probe]
    is_list = declared["type"].startswith("list")
    callers = {"numpy": hosts.adapter("numpy").caller(package, name)}
    known: dict[type, str] = {}

    def host_of(kind: type) -> str:
        if kind in known:
            return known[kind]
        host = hosts.owner_of(kind)
        if host is None:
            raise ValidationError(
                f"{package.name}.{name}: {declared['name']}{'[0]' * is_list} must be "
                f"{hosts.TENSOR_KINDS}, got a value of type {kind.__name__}"
            )
        if host not in callers:
            callers[host] = hosts.adapter(host).caller(package, name)
        known[kind] = host
        return host

    # torch.compile runs a function with this mark instead of tracing it, so an op can be
    # registered by a first call that is being compiled.
    host_of._dynamo_marked_constant = True  # type: ignore[attr-defined]

    def route(*args: Any) -> Any:
        return callers[host_of(type(args[probe]))](*args)

    def route_list(*args: Any) -> Any:
        tensors = args[probe]
        if not isinstance(tensors, (list, tuple)) or len(tensors) == 0:
            return callers["numpy"](*args)  # which says what is wrong
        return callers[host_of(type(tensors[0]))](*args)

    return route_list if is_list else route, callers


def _default(value: Any, declared: str) -> Any:
    if isinstance(value, list):
        return tuple(_default(item, declared) for item in value)
    is_float = declared.replace("list<", "").startswith("float")
    return float(value) if is_float and value is not None else value  # JSON has "inf" as text


def _docstring(op: dict[str, Any]) -> str:
    lines = [op.get("doc") or f"The op {op['op_type']}."]
    for title, params in (
        ("Args", [*op["inputs"], *op.get("attrs", [])]),
        ("Returns", op.get("outputs", [])),
    ):
        lines += ["", f"{title}:"] if params else []
        for param in params:
            lines.append(f"    {param['name']}: {'inout ' * ('inout' in param)}{param['type']}")
            lines += [f"        {line}" for line in param.get("doc", "").splitlines()]
    return "\n".join(lines)
