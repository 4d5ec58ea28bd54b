"""Where an op comes from, or why it does not exist."""

from __future__ import annotations

import difflib
import functools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from opweld.doctor import devices, elf, installed, kinds, subjects
from opweld.doctor.child import Trial
from opweld.doctor.devices import Devices
from opweld.doctor.examiner import Examined
from opweld.doctor.findings import Finding, command, listed, some
from opweld.doctor.headers import Unreadable
from opweld.doctor.offers import Offer, offer_of, torch_blocks
from opweld.doctor.op_names import OpName
from opweld.doctor.subjects import Subject
from opweld.spec.names import snake_case

_REGISTERS = (
    r"custom_op|triton_op|\.define\(|register_ffi_target|register_custom_call_target|onnx_op"
)


class Want(NamedTuple):
    op: OpName
    model: str  # the file that calls it; empty for --op


class Catalogue:
    """The libraries at hand: those named, those beside a model, and those installed."""

    def __init__(self, given: Sequence[Subject]) -> None:
        self._given = given
        folders = {os.path.dirname(s.model.path): None for s in given if s.model}
        self._beside = [os.path.join(f, name) for f in folders for name in sorted(os.listdir(f))]
        self.given = _offers(path for subject in given for path in subject.libraries)

    @functools.cached_property
    def unnamed(self) -> list[str]:
        """The libraries that were not named, but for the frameworks' own and NVIDIA's huge ones."""
        frameworks = filter(None, map(installed.find_framework, installed.FRAMEWORKS))
        folders = (*(framework.folder for framework in frameworks), *installed.locate("nvidia"))
        skipped = tuple(os.path.realpath(folder) + os.sep for folder in folders)
        named = {os.path.realpath(path) for subject in self._given for path in subject.libraries}
        beside = map(os.path.realpath, filter(installed.LIBRARY_NAME.search, self._beside))
        paths = dict.fromkeys((*beside, *installed.owners()))
        return [path for path in paths if path not in named and not path.startswith(skipped)]

    @functools.cached_property
    def others(self) -> list[Offer]:
        return _offers(self.unnamed)

    def provider(self, op: OpName) -> Offer | None:
        def fit(offer: Offer) -> tuple[bool, bool]:
            name = offer.find(op) or ""
            return (offer.ops.get(name) or 0) >= (op.version or 0), name in offer.ops

        found = [offer for offer in self.given if offer.find(op)]
        # A mere string in some installed library says too little, unless a namespace backs it.
        sure = bool(op.namespace or op.host)
        found = found or [o for o in self.others if (n := o.find(op)) and (sure or n in o.ops)]
        return max(found, key=fit, default=None)

    def python_source(self, op: OpName) -> str | None:
        """A Python file that seems to define the op."""
        namesake = installed.locate(op.namespace) if op.namespace not in ("torch", "opweld") else []
        paths = (
            *(path for subject in self._given for path in subject.sources),
            *self._beside,
            *subjects.files_in(namesake),
        )
        name = rf"""["':]{re.escape(op.name)}["'(.]"""
        patterns = (_REGISTERS, name, re.escape(op.namespace))
        return next((p for p in paths if p.endswith(".py") and subjects.has_all(p, patterns)), None)


def judge(
    want: Want,
    catalogue: Catalogue,
    examined: dict[str, Examined],
    trial: Trial | None,
    target: Devices,
) -> Iterator[Finding]:
    op, offer = want.op, catalogue.provider(want.op)
    library = examined[offer.path] if offer else None
    added = {name: o for o in (trial.outcomes if trial else ()) for name in o.ops}
    seen = [name for name in added if _is(op, name)]
    if offer and (newest := offer.ops.get(offer.find(op) or "")) and (op.version or 0) > newest:
        cause = f"{op.text} is version {op.version} of the op, and the library ends at {newest}"
        fix = "install a newer release of the library"
        yield Finding("library-too-old", want.model, cause, [f"the library is {offer.path}"], fix)
    elif trial and seen:
        step = added[seen[0]].step
        if library and library.subject.modules and step.path and step.loader != "import":
            yield _never_loaded(want, library)
        else:
            how = _how(offer, op) if offer and step.path else f"import {step.module}"
            yield _found(want, f"{op.text} is added by {step}", how)
        yield from _check_kernels(op, step.path, [trial.kernels.get(n) for n in seen], target)
    elif library and (library.faults or (trial and _failed(trial, library.path))):
        cause = f"{op.text} does not exist, because its library does not load"
        evidence = [f"{library.path} defines it", *(f.cause for f in library.faults[:3])]
        if trial and any(
            o.step.module in library.subject.modules and not o.error for o in trial.outcomes
        ):
            evidence.append(f"importing {library.subject.modules[0]} hides the error")
        yield Finding("op-missing", want.model, cause, evidence, "mend the library, as told above")
    elif offer and not (trial and trial.complete and offer.host in ("torch", "paddle")):
        certain = offer.find(op) in offer.ops
        verb = "is defined" if certain else "seems, from a string, to be defined"
        yield _found(want, f"{op.text} {verb} in {offer.path}", _how(offer, op))
        if finding := check_backend(offer, target, op.text):
            yield finding
    elif op.built_in and not trial:
        cause = f"{op.text} would be one of torch's own ops"
        yield Finding("op-found", want.model, cause, (), "add --load to ask torch for it", False)
    elif not (trial and any(s.modules for s in (x.subject for x in examined.values()))) and (
        source := catalogue.python_source(op)
    ):
        cause = f"{op.text} seems to be defined by Python code, in {source}"
        yield Finding("op-found", want.model, cause, (), "import that module first", False)
    else:
        yield _missing(want, catalogue, list(added))


def check_backend(offer: Offer, target: Devices, what: str) -> Finding | None:
    """From the file alone, which shows the library's backends but not each op's."""
    file = elf.read(offer.path)
    keys = torch_blocks(file).keys
    has_gpu_code = any(file.section(name)[1] for name in (".nv_fatbin", ".hip_fatbin"))
    uses_gpu = any(re.search(r"cuda|cublas|cudnn|hip", name) for name in file.needed)
    if any(key.startswith("Composite") for key in keys):
        return None
    has = {
        "cuda": has_gpu_code or uses_gpu or "CUDA" in keys,
        "cpu": "CPU" in keys or "CUDA" not in keys,
    }
    if any(has[backend] for backend in target.backends):
        return None
    evidence = [f"it registers kernels for {listed(sorted(keys))}"] if keys else []
    code = listed(devices.architectures(file))
    evidence.append(f"it has GPU code for {code}" if code else "it has no device code section")
    return _no_kernel(what, offer.path, target, evidence, target.chosen)


def _check_kernels(
    op: OpName, path: str, tables: list[dict[str, list[str]] | None], target: Devices
) -> Iterator[Finding]:
    known = [table for table in tables if table]
    if known and not any(set(table["backends"]) & set(target.backends) for table in known):
        kernels = sorted({kernel for table in known for kernel in table["kernels"]})
        evidence = [f"its kernels are: {listed(kernels, 20) or 'none'}"]
        yield _no_kernel(op.text, path, target, evidence, True)


def _no_kernel(what: str, path: str, target: Devices, evidence: list[str], sure: bool) -> Finding:
    backend = target.backends[-1]
    fix = {
        "cpu": "run it on a device that it has a kernel for, or add a CPU kernel",
        "cuda": "rebuild it where nvcc is found (many builds need `FORCE_CUDA=1`), or use the CPU",
    }
    cause = f"{what} has no kernel for {' or '.join(target.backends)}"
    return Finding("no-kernel", path, cause, evidence, fix[backend], sure)


def _offers(paths: Iterable[str]) -> list[Offer]:
    found = []
    for path in paths:
        try:
            found.append(offer_of(elf.read(path)))
        except Unreadable:
            continue
    return list(filter(None, found))


def _is(op: OpName, registered: str) -> bool:
    namespace, _, rest = registered.rpartition("::")
    name, _, overload = rest.partition(".")
    same_overload = op.overload in ("", overload) or (not overload and op.version is not None)
    same_name = op.name == name or (name[:1].isupper() and op.name == snake_case(name))
    return registered == op.text or (
        op.namespace in ("", namespace) and same_name and same_overload
    )


def _failed(trial: Trial, path: str) -> bool:
    return any(outcome.error and outcome.step.path == path for outcome in trial.outcomes)


def _how(offer: Offer, op: OpName) -> str:
    file = elf.read(offer.path)
    if offer.host == "opweld":
        arguments = {None: "", "onnxruntime": '.register("onnxruntime", session_options)'}
        return kinds.how_to_load(offer.path, "opweld") + arguments.get(
            op.host, f'.register("{op.host}")'
        )
    is_module = offer.host in ("torch", "jax") and "python" in kinds.kinds_of(file)
    owner = installed.owners().get(file.real)
    if owner and offer.host != "onnxruntime":
        top = os.path.relpath(file.real, os.path.realpath(str(owner.locate_file(""))))
        if os.sep in top:
            return f"import {top.split(os.sep)[0]}"
    return kinds.how_to_load(offer.path, "python" if is_module else offer.host)


def _found(want: Want, cause: str, how: str) -> Finding:
    before = "the model is loaded" if want.model else "the op is used"
    return Finding("op-found", want.model, cause, (), f"run `{how}` before {before}", False)


def _never_loaded(want: Want, library: Examined) -> Finding:
    module = library.subject.modules[0]
    cause = f"{want.op.text} does not exist after `import {module}`: its library is never loaded"
    evidence = [f"loading {library.path} adds it"]
    fix = f"run `{kinds.how_to_load(library.path, library.kinds[0])}`, best in the package itself"
    return Finding("never-loaded", want.model, cause, evidence, fix)


def _missing(want: Want, catalogue: Catalogue, added: list[str]) -> Finding:
    op = want.op
    offers = [
        o
        for o in (*catalogue.given, *catalogue.others)
        if o.host == "opweld" or op.host in (None, o.host)
    ]
    names = {*added, *(name for offer in offers for name in offer.names())}
    near = _nearest(op, names)
    evidence = [f"nearest: {listed(near)}"] if near else []
    evidence += some(f"{o.path} has {listed(o.names()) or 'other ops'}" for o in catalogue.given)
    evidence.append(
        f"{len(offers)} libraries of ops were searched: those named, "
        + "those beside the model, " * bool(want.model)
        + "and those installed"
    )
    whose = (
        f" (look for a package named {op.namespace})" if op.namespace and not op.built_in else ""
    )
    fix = f"install or build the library that defines it{whose}"
    if want.model:
        fix += f", then check with {command('opweld', 'doctor', want.model, 'LIBRARY')}"
    elif near:
        fix = f"if the name is misspelt, use {near[0]}; otherwise {fix}"
    cause = f"nothing at hand provides {op.text}" + ", which the model calls" * bool(want.model)
    return Finding("op-missing", want.model, cause, evidence, fix)


def _nearest(op: OpName, names: set[str]) -> list[str]:
    """Judged by the op's own name, or a long namespace would make all of its ops look alike."""
    if not op.overload:
        names = {name.partition(".")[0] for name in names}
    wanted = snake_case(op.name) + f".{op.overload}" * bool(op.overload)

    def likeness(name: str) -> tuple[float, bool]:
        namespace, _, plain = name.rpartition("::")
        word = wanted if "." in plain else snake_case(op.name)
        ratio = difflib.SequenceMatcher(None, word[:200], snake_case(plain)).ratio()
        return ratio, namespace == op.namespace

    ranked = sorted(((likeness(name), name) for name in names), reverse=True)
    return [name for (ratio, _), name in ranked[:3] if ratio >= 0.7]
