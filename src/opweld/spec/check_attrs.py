"""Checks attributes: their numbers, their defaults, and the defaults against the op's rules."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from opweld.spec import dtypes, limits
from opweld.spec import expr as e
from opweld.spec import model as m
from opweld.spec.diagnostics import Report, suggest
from opweld.spec.evaluate import Fault, evaluate
from opweld.spec.types import BOOL, Type
from opweld.spec.values import Refusal, coerce, show


def check_attrs(op: m.Op, report: Report) -> tuple[m.Attr, ...]:
    owners: dict[int, str] = {}
    checked = []
    for position, attr in enumerate(op.attrs, start=1):
        number = position if attr.number is None else attr.number
        if not 1 <= number <= limits.FIELD_NUMBER or number in limits.RESERVED_FIELD_NUMBERS:
            hint = f"use 1 to {limits.FIELD_NUMBER}, outside 19000 to 19999"
            report.error(f"@{number} is not a valid field number", attr.span, hint)
        elif number in owners and op.damaged is None:
            taken = {other.number for other in op.attrs} | owners.keys()
            free = next(n for n in range(1, len(taken) + 2) if n not in taken)
            hint = f"'{owners[number]}' has it; give '{attr.name}' @{free}"
            report.error(f"duplicate field number @{number}", attr.span, hint)
        owners.setdefault(number, attr.name)
        checked.append(_with_default(replace(attr, number=number), report))
    return tuple(checked)


def _with_default(attr: m.Attr, report: Report) -> m.Attr:
    written = attr.written_default
    if written is None:
        return replace(attr, has_default=attr.type.optional)
    value = None
    try:
        value = _plain(written, attr.type.innermost)
        return replace(attr, has_default=True, default=coerce(attr.name, value, attr.type))
    except Refusal as refusal:
        hint = f"write a value of type {attr.type}"
        if value is None and isinstance(written, e.Constant):
            hint = f"make it optional: {attr.type}?"
        elif isinstance(value, str):
            choices = dtypes.ALL if attr.type.kind == "dtype" else attr.type.members
            hint = suggest(value, choices, hint)
        report.error(f"bad default: {refusal}", written.span, hint)
        return attr


def _plain(node: e.Expr, innermost: Type) -> Any:
    match node:
        case e.Constant(value):
            return value
        case e.ListOf(items):
            return [_plain(item, innermost) for item in items]
        case e.Name(name) if innermost.kind in ("enum", "dtype"):
            return name
        case e.Name("inf") | e.Unary("+", e.Name("inf")):
            return math.inf
        case e.Unary("-", e.Name("inf")):
            return -math.inf
    raise Refusal("it must be a literal, with text in quotes")


def check_defaults_against_rules(op: m.Op, report: Report) -> None:
    attrs = {attr.name: attr for attr in op.attrs}
    defaults = {attr.name: attr.default for attr in op.attrs if attr.has_default}
    for assertion in op.assertions:
        if assertion.test.tree.type != BOOL:
            continue
        for part in _conjuncts(assertion.test.tree):
            used = sorted(e.mentioned_names(part))
            # "One of these must be given" is a fair rule for optionals that default to None.
            if len(used) > 1 and any(defaults.get(name, 0) is None for name in used):
                break
            try:
                if evaluate(part, defaults):
                    continue
            except KeyError:  # it depends on the call
                continue
            except Fault:
                pass
            used = [name for name in used if name in defaults]
            shown = ", ".join(f"{name}={show(defaults[name], attrs[name].type)}" for name in used)
            if used:
                message = f"the default breaks the rule '{assertion.test.text}' ({shown})"
                at = attrs[used[0]].written_default or attrs[used[0]]
                report.error(message, at.span, f"change it, or the rule at {assertion.span}")
            else:
                report.error("this rule never holds", assertion.span, "no call could pass it")
            break


def _conjuncts(tree: e.Expr) -> Iterator[e.Expr]:
    if isinstance(tree, e.Binary) and tree.op == "and":
        yield from _conjuncts(tree.left)
        yield from _conjuncts(tree.right)
    else:
        yield tree
