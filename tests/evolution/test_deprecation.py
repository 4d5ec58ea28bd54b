"""Old names and deprecated attributes keep working, and warn once."""

import inspect
import warnings

import numpy as np
import pytest
from support import write

import opweld

SPEC = """
op Shift {
  version 2
  input  x : tensor<float64>
  output y : tensor
  attr step  : float renamed from by in 2
  attr times : int
  attr flip  : bool = false deprecated "use a negative step"
}
op Relic { deprecated  input x : tensor<float64>  output y : tensor }
"""
X = np.ones(1)


@pytest.fixture
def lib(tmp_path, request):
    """Each test has its own package, since a warning is given once in a process."""
    lib = opweld.load(write(tmp_path, {f"{request.node.name}.op": SPEC}))
    lib.shift.kernel(lambda x, y, step, times, flip: y.fill(step * times * (-1 if flip else 1)))
    lib.relic.kernel(lambda x, y: y.fill(0))
    return lib


def warned(*calls):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [call() for call in calls for _ in range(2)]
    assert {(w.category, w.filename) for w in caught} <= {(DeprecationWarning, __file__)}
    return results[::2], [str(w.message).partition(".")[2] for w in caught]


def test_calls(lib):
    assert warned(lambda: lib.shift(X, 2.0, 3)[0]) == ([6], [])
    assert warned(
        lambda: lib.shift(X, by=2.0, times=4)[0],
        lambda: lib.shift(X, 2.0, 1, True)[0],
        lambda: lib.relic(X)[0],
    ) == (
        [8, -2, 0],
        [
            "Shift: by was renamed to step",
            "Shift: flip is deprecated; use a negative step",
            "Relic is deprecated",
        ],
    )
    assert str(inspect.signature(lib.shift)) == "(x, step, times, flip=False, *, out=None)"
    assert "Deprecated: use a negative step" in lib.shift.__doc__
    with pytest.raises(opweld.ValidationError, match="step is given twice"):
        lib.shift(X, 1.0, 1, by=1.0)
    with pytest.raises(TypeError, match="times is required"):
        lib.shift(X, 1.0)


def test_stored_attributes(lib):
    stored = '{"version": 1, "attrs": {"by": 2, "times": 1, "flip": true}}'
    results, messages = warned(
        lambda: lib.shift.decode(stored),
        lambda: lib.shift.encode(by=2.0, times=1) == lib.shift.encode(step=2.0, times=1),
    )
    assert results == [{"step": 2.0, "times": 1, "flip": True}, True]
    assert [message.split()[1] for message in messages] == ["flip", "by"]
