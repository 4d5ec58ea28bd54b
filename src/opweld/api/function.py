"""An op as a Python function, made from the library's schema.

It is generated source and not a callable object: that gives it a real signature, costs less per
call, and is something that `torch.compile` can trace.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opweld import hosts
from opweld._errors import BuildError, ValidationError
from opweld.core.package import LoadedPackage
from opweld.spec import names

_TEMPLATE = """\
def {name}({parameters}):
    {into}
    if _type({probe}) is _ndarray:
        return _numpy({arguments})
    return _route({arguments})
"""
_INTO = "if out is not None: return _into(out, {arguments})"
_METHODS = {
    "explain": "explain(*args, **kwargs): which kernel this call would run, and why.",
    "encode": "encode(**attrs): the attributes as bytes that every later version can decode.",
    "decode": "decode(blob): all of today's attributes, from bytes of this or an earlier version.",
    "kernel": 'kernel(function, *, backend="CPU", layout="CONTIGUOUS", dtypes=None, arrays="numpy")'
    ": adds a Python kernel and returns the op. Also a decorator.",
    "install": 'install("aten::name", arguments=None): makes this op the CPU kernel of one of '
    "torch's own. Returns a context manager, whose remove() undoes it.",
}


class _Untransformed:
    """What `paddle.jit.marker.unified` attaches: to_static calls the function as it is."""

    def need_transform(self, mode: Any) -> bool:
        return False

    def need_capture_control_flow(self) -> bool:
        return False


def make_function(package: LoadedPackage, op: dict[str, Any]) -> Callable[..., Any]:
    name = names.snake_case(op["op_type"])
    inputs, attrs = op["inputs"], op.get("attrs", [])
    arguments = [param["name"] for param in (*inputs, *attrs)]
    if any(map(names.problem, (name, *arguments))):
        raise BuildError(f"cannot load {package.module.path}: its schema is damaged")

    seeds = [tensor["name"] for tensor in inputs if tensor["type"] == "seed"]
    required = [i for i, t in enumerate(inputs) if t["type"][-1] != "?" and t["name"] not in seeds]
    defaults: dict[str, Any] = {tensor["name"]: None for tensor in inputs[required[-1] + 1 :]}
    defaults |= {a["name"]: _default(a["default"], a["type"]) for a in attrs if "default" in a}
    takes_out = _takes_out(op) and "out" not in arguments
    by_name = [*seeds, *["out"] * takes_out]
    defaults |= dict.fromkeys(by_name)
    parameters: list[str] = []
    for argument in (*(a for a in arguments if a not in seeds), *by_name):
        follows_default = argument not in defaults and "=" in "".join(parameters)
        if (follows_default or argument in by_name) and "*" not in parameters:
            parameters.append("*")
        parameters.append(argument + f"=_defaults['{argument}']" * (argument in defaults))

    scope = {"_type": type, "_ndarray": np.ndarray, "_defaults": defaults}
    scope |= _routing(package, op, required[0])
    source = _TEMPLATE.format(
        name=name,
        parameters=", ".join(parameters),
        into=_INTO.format(arguments=", ".join(arguments)) * takes_out,
        probe=arguments[required[0]],
        arguments=", ".join(arguments),
    )
    made: dict[str, Any] = {}
    exec(compile(source, f"<opweld {package.name}.{name}>", "exec"), scope, made)
    function: Callable[..., Any] = made[name]
    function.__doc__ = _docstring(op)
    setattr(function, "___jit_transform_options___", _Untransformed())  # noqa: B010
    for method in _METHODS:
        setattr(
            function, method, _method(method, package, op["op_type"], function, scope["_host_of"])
        )
    return function


def _method(name: str, *context: Any) -> Callable[..., Any]:
    def method(*args: Any, **kwargs: Any) -> Any:
        from opweld.api.methods import Methods

        return getattr(Methods(*context), name)(*args, **kwargs)

    method.__name__, method.__doc__ = name, _METHODS[name]
    return method


def _takes_out(op: dict[str, Any]) -> bool:
    """Whether its outputs are always the same new tensors, of sizes that are known beforehand."""
    outputs = op.get("outputs", ())
    texts = (f"{output['type']} {output.get('traits', '')}" for output in outputs)
    return bool(outputs) and not any(
        re.search(r"^list|\?|] .*\b(view|if) ", text) for text in texts
    )


def _routing(package: LoadedPackage, op: dict[str, Any], probe: int) -> dict[str, Any]:
    """Sends a call to the host that its first required tensor belongs to."""
    name, declared = op["op_type"], op["inputs"][probe]
    is_list = declared["type"].startswith("list")
    count = len(op.get("outputs", ()))
    calls, intos = {}, {}
    known: dict[type, str] = {}

    def meet(kind: type) -> str:
        if kind in known:
            return known[kind]
        host = hosts.owner_of(kind)
        if host is None:
            raise ValidationError(
                f"{package.name}.{name}: {declared['name']}{'[0]' * is_list} must be "
                f"{hosts.TENSOR_KINDS}, got a value of type {kind.__name__}"
            )
        if host not in calls:
            calls[host], intos[host] = hosts.adapter(host).callers(package, op)
        known[kind] = host
        return host

    # torch.compile runs a function with this mark instead of tracing it, so an op can be
    # registered by a first call that is being compiled.
    meet._dynamo_marked_constant = True  # type: ignore[attr-defined]

    def host_of(args: Sequence[Any]) -> str:
        tensor = args[probe]
        if not is_list:
            return meet(type(tensor))
        if not isinstance(tensor, (list, tuple)) or len(tensor) == 0:
            return "numpy"  # which says what is wrong
        return meet(type(tensor[0]))

    def route(*args: Any) -> Any:
        host = host_of(args)
        return calls[host](*args)

    def into(out: Any, *args: Any) -> Any:
        if count > 1 and not (isinstance(out, (list, tuple)) and len(out) == count):
            raise ValidationError(f"{package.name}.{name}: out must be a tuple of {count} tensors")
        host = host_of(args)
        intos[host](tuple(out) if count > 1 else (out,), args)
        return tuple(out) if count > 1 else out

    return {"_numpy": calls[meet(np.ndarray)], "_route": route, "_into": into, "_host_of": host_of}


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
            declared = "inout " * ("inout" in param) + f"{param['type']} {param.get('traits', '')}"
            lines.append(f"    {param['name']}: {declared.rstrip()}")
            lines += [f"        {line}" for line in param.get("doc", "").splitlines()]
    return "\n".join(lines)
