"""A torch schema string, as in `rescale(Tensor x, float scale=1.0) -> Tensor`."""

from __future__ import annotations

import ast
import math
import re
import warnings
from typing import Any, NamedTuple

from opweld.spec.importers.draft import Arity, Draft, Imported, Unconvertible, convert

_HEAD = re.compile(r"\s*(?:(\w+)::)?(\w+)(?:\.(\w+))?\s*\(", re.ASCII)
_TOKEN = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|.""", re.DOTALL)
_PARAM = re.compile(
    r"""(?P<base>\w++)\s*+(?:\((?P<alias>[^)]*+)\)|(?P<bang>!))?\s*+
    (?P<suffixes>(?:\?\s*+|\[\s*+\d{0,3}\s*+\]\s*+)*+)(?:\((?P<outer>[^)]*+)\)|(?P<late>!))?\s*+
    (?P<name>\w*+)\s*+(?:=\s*+(?P<default>.+))?""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_ATTR_TYPES = {
    **{name: name for name in ("int", "float", "bool")},
    "SymInt": "symint",
    "SymBool": "bool",
    "SymFloat": "float",
    "DeviceIndex": "int",
    "Scalar": "scalar",
    "ScalarType": "dtype",
    **dict.fromkeys(("str", "Dimname", "Device"), "string"),
    "Layout": "enum { strided, sparse_coo, sparse_csr, sparse_csc, sparse_bsr, sparse_bsc }",
    "MemoryFormat": "enum { contiguous_format, preserve_format, channels_last, channels_last_3d }",
}
_NUMBERS = {"int": "int64", "SymInt": "int64", "DeviceIndex": "int64", "float": "float64"}
_NUMBERS |= {"bool": "bool", "SymBool": "bool", "Scalar": "float64"}
_WORDS = {"Mean": 1, "long": "int64", "float": "float32", "double": "float64"}
_WORDS_OF_FLOATS = {"inf": math.inf, "-inf": -math.inf}
# A printed schema shows these as numbers.
_CODES = {
    "ScalarType": ("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"),
    "MemoryFormat": ("contiguous_format", "preserve_format", "channels_last", "channels_last_3d"),
    "Layout": ("strided",),
}


class _Param(NamedTuple):
    base: str
    alias: str
    suffixes: list[str]  # "?" or "[n]", innermost first
    name: str
    default: str | None
    by_name: bool

    @property
    def written(self) -> bool:
        return "!" in self.alias


def from_torch(schema: str) -> Imported:
    head = _HEAD.match(schema)
    if head is None:
        return Imported(schema.strip()[:60], refusal="expected name(arguments) -> results")
    name, overload = head[2], head[3] or ""
    in_place = name.endswith("_") and not name.endswith("__")
    source = schema[: head.end() - 1].strip()
    words = "_".join((name, "inplace" * in_place, overload))
    return convert(source, words, lambda draft: _fill(draft, schema[head.end() :]))


def namespace_of(schema: str) -> str | None:
    head = _HEAD.match(schema)
    return head[1] if head else None


def _fill(draft: Draft, text: str) -> None:
    args, rest = _params(text)
    if not rest.lstrip().startswith("->"):
        raise Unconvertible("expected '->' after the arguments")
    rest = rest.lstrip()[2:].strip()
    returns, rest = _params(rest[1:] if rest.startswith("(") else rest + ")")
    if rest.strip():
        raise Unconvertible(f"unexpected text after the results: {rest.strip()[:40]!r}")

    outs = [arg for arg in args if arg.by_name and arg.written and arg.base == "Tensor"]
    if outs:
        draft.notes.append(
            f"{', '.join(a.name for a in outs)}: outputs, which callers give as out="
        )
    args = [arg for arg in args if arg not in outs]
    tensors = [arg for arg in args if arg.base == "Tensor"]
    for arg in args:
        _argument(draft, arg)
    if args[: len(tensors)] != tensors:
        draft.notes.append("tensors come before attributes, so the order has changed")
    if tensors:
        draft.notes.append("give the tensors their dtypes; they all share one for now")

    written = {arg.alias for arg in (*args, *outs) if arg.written}
    results = [*outs, *(result for result in returns if result.alias not in written)]
    for i, result in enumerate(results):
        _result(draft, result, result.name or "result" + str(i) * (len(results) > 1))
    draft.entry["effect"] = not results and not written


def _params(text: str) -> tuple[list[_Param], str]:
    """The parameters up to the closing parenthesis, and the text after it."""
    parts, depth, start = [], 0, 0
    for token in _TOKEN.finditer(text):
        if depth == 0 and token[0] in (",", ")"):
            parts.append(text[start : token.start()].strip())
            start = token.end()
            if token[0] == ")":
                break
        depth += (token[0] in ("(", "[")) - (token[0] in (")", "]"))
    else:
        raise Unconvertible("a '(' is never closed")
    params, by_name = [], False
    for part in [] if parts == [""] else parts:
        by_name |= part == "*"
        if found := _PARAM.fullmatch(part):
            alias = found["alias"] or found["outer"] or ""
            alias = f"{found['name']}!" if found["bang"] or found["late"] else alias
            suffixes = re.findall(r"\?|\[\d*\]", re.sub(r"\s", "", found["suffixes"]))
            params.append(
                _Param(found["base"], alias, suffixes, found["name"], found["default"], by_name)
            )
        elif part != "*":
            raise Unconvertible(f"cannot read the parameter {part[:40]!r}")
    return params, text[start:]


def _arity(draft: Draft, param: _Param, name: str) -> Arity:
    lists = [suffix for suffix in param.suffixes if suffix != "?"]
    optional = param.suffixes[-1:] == ["?"]
    if len(lists) > 1:
        raise Unconvertible(f"{name} is a list of lists of tensors")
    if lists and param.suffixes[0] == "?":
        draft.lost.append(f"the tensors of {name} cannot be None")
    if lists:
        return "optional list" if optional or param.default == "[]" else "list"
    return "optional" if optional else "one"


def _argument(draft: Draft, arg: _Param) -> None:
    if not arg.name:
        raise Unconvertible(f"an argument of type {arg.base} has no name")
    if arg.base == "Tensor":
        name = draft.name(arg.name)
        draft.input(name, _arity(draft, arg, name), inout=arg.written)
    elif arg.base == "Generator":
        draft.entry["inputs"].append({"name": draft.name("seed", quiet=True), "type": "seed"})
        draft.notes.append(f"{arg.name} became a seed, which is drawn from the host's generator")
    elif arg.base in _ATTR_TYPES and "?" not in arg.suffixes[:-1]:
        declared = _ATTR_TYPES[arg.base]
        for suffix in arg.suffixes:
            declared = declared + "?" if suffix == "?" else f"list<{declared}>"
        default = {} if arg.default is None else {"default": _default(arg, arg.default)}
        draft.attr(name := draft.name(arg.name), declared, **default)
        if arg.written:
            draft.lost.append(f"{name} was written in place, which an attribute cannot be")
        if size := next((suffix[1:-1] for suffix in arg.suffixes if suffix[1:-1]), ""):
            draft.notes.append(
                f"{name} was {arg.base}[{size}]; it takes a list of any length, and no lone value"
            )
    elif arg.default is None:
        raise Unconvertible(f"{arg.name} has the type {arg.base}{''.join(arg.suffixes)}")
    else:
        draft.lost.append(f"{arg.name}, of type {arg.base}{''.join(arg.suffixes)}")


def _default(arg: _Param, text: str) -> Any:
    value: Any
    if text in _WORDS_OF_FLOATS or (text.isidentifier() and text not in ("None", "True", "False")):
        value = _WORDS_OF_FLOATS.get(text) or _WORDS.get(text, text)
    else:
        try:
            with warnings.catch_warnings(action="ignore"):  # Python's, about the user's text
                value = ast.literal_eval(text)
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            value = ...
        if not _is_plain(value):
            raise Unconvertible(f"cannot read the default of {arg.name}: {text[:40]!r}")
    if type(value) is int and value in range(len(_CODES.get(arg.base, ()))):
        return _CODES[arg.base][value]
    size = next((suffix[1:-1] for suffix in arg.suffixes if suffix != "?"), "")
    return [value] * int(size) if size and isinstance(value, int | float) else value


def _is_plain(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | None)


def _result(draft: Draft, result: _Param, wanted: str) -> None:
    name = draft.name(wanted, quiet=not result.name)
    if result.base in _NUMBERS and not result.suffixes:
        draft.lost.append(f"{name} was a plain {result.base}, and is a tensor of rank 0")
        return draft.output(name, "one", _NUMBERS[result.base], shape="[]")
    if result.base != "Tensor":
        raise Unconvertible(f"it returns a {result.base}{''.join(result.suffixes)}")
    if result.alias and not result.written:
        draft.lost.append(f"{name} was a view of an input; say which with the trait 'view'")
    return draft.output(name, _arity(draft, result, name))
