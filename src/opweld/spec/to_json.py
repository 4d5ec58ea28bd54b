"""A checked model as the JSON form. This is the schema that a built library carries."""

from __future__ import annotations

import hashlib
import json
import math
from typing import Any

from opweld.spec import model as m
from opweld.spec.parse_json import FORMAT


def package_to_json(package: m.Package) -> dict[str, Any]:
    ops = [_op(op) for op in package.ops]
    return _set(format=FORMAT, package=package.name, doc=package.doc, ops=ops)


def signature_of(op: m.Op) -> str:
    """A digest of all that a kernel may rely on. Kernels fit any op that has the same one."""
    entry = _op(op)
    for param in (*entry["inputs"], *entry.get("outputs", ()), *entry.get("attrs", ())):
        param.pop("doc", None)
    parts = [entry.get(key) for key in ("types", "inputs", "outputs", "attrs")]
    parts.append([assertion.test.text for assertion in op.assertions])
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


def _op(op: m.Op) -> dict[str, Any]:
    return _set(
        op_type=op.name,
        doc=op.doc,
        internal=op.internal,
        types={var.name: list(var.dtypes) for var in op.type_vars},
        inputs=[_tensor(tensor) for tensor in op.inputs],
        outputs=[_tensor(tensor) for tensor in op.outputs],
        attrs=[_attr(attr) for attr in op.attrs],
        validators=[_set(rule=a.test.text, message=a.message) for a in op.assertions],
        grads=[rule.text for rule in op.grads],
        tangents=[rule.text for rule in op.tangents],
        batch=op.batch and op.batch.text,
        autocast=op.autocast and op.autocast.text,
        effect=op.effect,
        nondeterministic=op.nondeterministic,
    )


def _tensor(tensor: m.Tensor) -> dict[str, Any]:
    return _set(
        name=tensor.name,
        type=tensor.type_text,
        traits=" ".join(tensor.traits.values()),
        inout=tensor.mutable,
        doc=tensor.doc,
    )


def _attr(attr: m.Attr) -> dict[str, Any]:
    entry = _set(name=attr.name, type=str(attr.type), number=attr.number, doc=attr.doc)
    if attr.has_default:
        entry["default"] = _value(attr.default)
    return entry


def _value(value: Any) -> Any:
    if isinstance(value, list):
        return [_value(item) for item in value]
    return repr(value) if isinstance(value, float) and math.isinf(value) else value


def _set(**entries: Any) -> dict[str, Any]:
    return {key: value for key, value in entries.items() if value}
