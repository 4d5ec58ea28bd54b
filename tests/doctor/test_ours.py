"""opweld's own libraries, and models that call their ops."""

import json
import re
import shutil
import zipfile

import pytest
from support import write

import opweld


@pytest.fixture
def library(demo, tmp_path):
    (tmp_path / "libs").mkdir()
    return shutil.copy(demo._package.module.path, tmp_path / "libs/libdemo.so")


def exported(path, target):
    """The part of a torch.export file that names an op. test_torch.py reads whole ones."""
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model/models/model.json", json.dumps({"nodes": [{"target": target}]}))
    return path


def test_every_spelling_of_an_op(bench, library):
    spellings = (
        *("rescale", "demo.Rescale", "torch.ops.demo.rescale.v1"),
        *("opweld.demo.Rescale", "custom_op.opweld__demo__Rescale"),
    )
    for op in spellings:
        assert f"opweld.load('{library}')" in bench.told(library, problems="", op=op)
    assert "use demo::Rescale" in bench.told(library, problems="op-missing", op="demo::rescael")


def test_its_real_kernels(bench, library):
    text = bench.told(library, problems="no-kernel", op="demo.rescale", device="cuda", load=True)
    assert "adds demo::Rescale" in text and "its kernels are: cpu" in text
    bench.told(library, problems="", op="demo.rescale", device="cpu", load=True)


def test_a_library_from_a_newer_opweld(bench, library):
    library.write_bytes(
        re.sub(rb'"format": ?\d', lambda m: m[0][:-1] + b"9", library.read_bytes(), count=1)
    )
    with pytest.raises(opweld.BuildError, match="upgrade opweld"):
        opweld.load(library)
    assert "manifest format 9" in bench.told(library, problems="host-too-old")


def test_a_model_from_a_newer_library(bench, library):
    model = exported(bench.folder / "model.pt2", "torch.ops.demo.rescale.v7")
    assert "version 7 of the op" in bench.told(model, library, problems="library-too-old")


def test_an_installed_package_is_named(bench, library, monkeypatch):
    model = exported(bench.folder / "model.pt2", "torch.ops.demo.rescale.v1")
    bench.told(model, problems="op-missing")
    files = {
        "my_ops/__init__.py": "raise SystemExit",
        "my_ops-2.0.dist-info/METADATA": "Name: my-ops\nVersion: 2.0",
        "my_ops-2.0.dist-info/RECORD": "my_ops/libdemo.so,,",
        "my_ops-2.0.dist-info/entry_points.txt": "[opweld.packages]\ndemo = my_ops:_library",
    }
    monkeypatch.syspath_prepend(site := write(bench.folder / "site", files))
    assert "package my_ops, which is built" in bench.told(model, problems="")
    shutil.copy(library, site / "my_ops")
    text = bench.told(model, problems="")
    assert "my-ops 2.0" in text and "opweld.register_installed('torch')" in text


def test_a_failed_load_carries_the_diagnosis(bench):
    other = bench.cxx("other.o", "int scale(long) { return 0; }")
    source = 'int scale(int); extern "C" int opweld_entry_v1() { return scale(1); }'
    library = bench.cxx("libbroken.so", source, other)
    with pytest.raises(opweld.BuildError, match="undefined symbol") as caught:
        opweld.load(library)
    assert "has    scale(long)" in str(caught.value)
    assert str(caught.value).partition("\n\n")[2] in bench.told(
        library, problems="declaration-differs"
    )
