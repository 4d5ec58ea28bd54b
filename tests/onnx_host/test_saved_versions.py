"""ONNX files that were saved with one version of an op, under another."""

import numpy as np
import onnx
import pytest
from onnx_host.runner import run_node, session_of
from support import ROOT

import opweld

FIXTURES = ROOT / "tests/fixtures"
X = np.array([1.0, 2])


@pytest.fixture(scope="module")
def old():
    return opweld.load(FIXTURES / "evolution/old")


@pytest.fixture(scope="module")
def new():
    return opweld.load(FIXTURES / "evolution/new")


def results(lib, name):
    session = session_of(FIXTURES / "saved_models" / name, lib)
    return [y.tolist() for y in session.run(None, {"x": X})]


def test_old_files_give_the_old_results(old, new):
    assert results(new, "v1.onnx") == results(old, "v1.onnx") == [[1, 2], [0.2, 0.4], [0.25, 0]]
    assert results(new, "v3.onnx") == [[2, 3], [5, 9], [1.1, 1.2]]


def test_a_newer_file_names_its_version(old):
    nodes = onnx.load(FIXTURES / "saved_models/v3.onnx").graph.node
    versions = [onnx.helper.get_node_attr_value(node, "opweld_version") for node in nodes]
    assert versions == [1, 3, 1]  # the lowest that can express each call
    with pytest.raises(Exception, match=r"saved\.Affine: this call needs version 3 of the op"):
        results(old, "v3.onnx")


def test_a_node_with_no_version_is_of_the_first(new):
    def affine(*inputs, **attrs):
        return run_node(new, "Affine", inputs, [X.dtype], **attrs)[0].tolist()

    assert affine(X) == [1, 2]
    assert affine(X, scale=3.0, twice=1) == [6, 12]
    assert affine(X, X, gain=3.0, opweld_version=3) == [5, 9]
    with pytest.raises(Exception, match="gain is an attribute of version 3, but the node is of"):
        affine(X, gain=3.0)
    with pytest.raises(Exception, match="scale is an attribute of version 1, but the node is of"):
        affine(X, scale=3.0, opweld_version=3)
    with pytest.raises(Exception, match="takes 1 inputs in version 1, got 2"):
        affine(X, X)
