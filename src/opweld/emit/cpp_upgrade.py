"""One version's upgrade rules as a C++ function, over detail/upgrade.h."""

from __future__ import annotations

from collections.abc import Sequence

from opweld.emit.cpp_expr import ExprWriter, value_type
from opweld.emit.cpp_text import comment, identifier, string
from opweld.spec import expr as e
from opweld.spec import model as m
from opweld.spec.types import NONE

_WRITER = ExprWriter({})


def emit_upgrade(old: m.OldVersion, after: Sequence[m.Attr]) -> list[str]:
    formulas = [*(a.test for a in old.assertions), *(formula for _, formula in old.rules)]
    used = {name for formula in formulas for name in e.mentioned_names(formula.tree)}
    body = [
        f"const auto {identifier(attr.name)} = call.attr<{value_type(attr.type)}>({i});"
        for i, attr in enumerate(old.attrs)
        if attr.name in used
    ]
    for assertion in old.assertions:
        body += [
            f"call.require({_WRITER.describe(assertion.test)},",
            f"             {string(assertion.message or '')},",
            f"             [&] {{ return {_WRITER.write(assertion.test.tree)}; }});",
        ]
    positions = {attr.name: i for i, attr in enumerate(after)}
    for name, formula in old.rules:
        body += [
            *comment(f"{name} = {formula.text}"),
            f"call.set({positions[name]}, {_WRITER.describe(formula)},",
            f"         [&] {{ return {_stored(formula.tree)}; }});",
        ]
    return ["void upgrade(const rt::Upgrade& call) {", *(f"  {line}" for line in body), "}"]


def _stored(node: e.Expr) -> str:
    """An opweld_value. Branches are stored one by one, since some may be None."""
    if isinstance(node, e.Conditional):
        test = _WRITER.write(node.test)
        return f"(({test}) ? {_stored(node.then)} : {_stored(node.otherwise)})"
    if node.type == NONE:
        return "opweld_value{}"
    return f"call.store({value_type(node.type)}({_WRITER.write(node)}))"
