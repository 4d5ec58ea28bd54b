"""What an earlier release wrote. These files are never regenerated."""

import numpy as np
import pytest
from support import ROOT

import opweld
from opweld.spec import codec, history

pytestmark = pytest.mark.filterwarnings("ignore:saved:DeprecationWarning")
FIXTURES = ROOT / "tests" / "fixtures" / "evolution"


@pytest.fixture(scope="module")
def old():
    return opweld.load(FIXTURES / "old")


@pytest.fixture(scope="module")
def new():
    return opweld.load(FIXTURES / "new")


def test_an_old_call_gives_the_old_result(old, new, native_of):
    x = np.arange(4.0)
    for attrs in ({}, {"scale": 3.0, "twice": True, "negate": True}, {"mode": "divide", "bias": 1}):
        blob = codec.encode("saved", old._package.ops["Affine"], attrs)
        upgraded = native_of(new).decode("Affine", blob)
        assert new.affine(x, **upgraded).tolist() == old.affine(x, **attrs).tolist()


@pytest.mark.parametrize(
    ("attrs", "inputs", "version"),
    [({"gain": 2.0}, (), 1), ({"times": 2}, (), 2), ({}, ("x", "shift"), 3)],
)
def test_an_old_library_reads_what_it_can_express(old, new, native_of, attrs, inputs, version):
    op, x = new._package.ops["Affine"], np.arange(4.0)
    assert history.lowest_version(op, attrs, inputs)[0] == version
    blob = native_of(new).encode("Affine", attrs, inputs)
    if version == 1:
        stored = native_of(old).decode("Affine", blob)
        assert old.affine(x, **stored).tolist() == new.affine(x, **attrs).tolist() == [1, 3, 5, 7]
    else:
        with pytest.raises(opweld.ValidationError, match=f"needs version {version} of the op"):
            native_of(old).decode("Affine", blob)
