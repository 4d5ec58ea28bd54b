"""Optionals, lists, mutation, views, layouts, ranges and seeds."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import opweld


def aligned(count, to=64, offset=0):
    raw = np.zeros(4 * count + 2 * to, np.uint8)
    start = -raw.ctypes.data % to + offset
    return raw[start : start + 4 * count].view(np.float32)


def test_optional_and_list_arguments(zoo):
    x, weight = np.ones((2, 3)), np.arange(6.0).reshape(3, 2)
    assert_array_equal(zoo.linear(x, weight), x @ weight)
    assert_array_equal(zoo.linear(x, weight, np.array([1.0, 2.0])), x @ weight + [1, 2])
    parts = zoo.split(np.arange(5.0), [2, 0, 3])
    assert [part.tolist() for part in parts] == [[0, 1], [], [2, 3, 4]]
    assert zoo.join(parts[::-1]).tolist() == [2, 3, 4, 0, 1]
    assert zoo.split(np.zeros(0), []) == []
    assert len(zoo.split(zoo.join([np.ones(1)] * 300), [1] * 300)) == 300
    assert zoo["ScaleGrad"](x, x, x[0], with_weight=False)[1] is None
    assert zoo["ScaleGrad"](x, x, x[0], with_weight=True)[1].tolist() == [2, 2, 2]
    assert zoo.nonzero(np.array([0, 1, 0, 2], "f4")).tolist() == [1, 3]


def test_writing_in_place(zoo):
    total = np.arange(6.0)
    assert zoo.add_into(total[:3], total[3:]) is None
    assert total.tolist() == [3, 5, 7, 3, 4, 5]
    zoo.add_into(total[1:], total[:-1])  # the input is read as it was before the call
    assert total.tolist() == [3, 8, 12, 10, 7, 9]
    with pytest.raises(
        opweld.DispatchError, match=r"total is not contiguous.*add a STRIDED kernel"
    ):
        zoo.add_into(total[::2], np.ones(3))
    with pytest.raises(
        opweld.ValidationError, match="total is written in place, but it is read-only"
    ):
        zoo.add_into(np.broadcast_to(total, 6), total)
    with pytest.raises(opweld.ValidationError, match="total cannot be copied"):
        zoo.add_into(total.astype(">f8"), total)
    assert total.tolist() == [3, 8, 12, 10, 7, 9]


def test_two_written_tensors_may_interleave(zoo):
    x = np.arange(8, dtype="f4").reshape(2, 4)
    zoo.swap(x[:, :2], x[:, 2:])
    zoo.swap(x[:, ::2], x[:, 1::2])
    assert x.tolist() == [[3, 2, 1, 0], [7, 6, 5, 4]]


@given(st.data())
def test_written_tensors_that_overlap_are_always_refused(zoo, data):
    base = np.zeros(200, "f4")
    shape = data.draw(st.tuples(st.integers(1, 3), st.integers(1, 3)))

    def draw():
        start, strides = (
            data.draw(st.integers(90, 110)),
            data.draw(st.tuples(*[st.integers(-8, 8)] * 2)),
        )
        cells = [start + np.dot(index, strides) for index in np.ndindex(shape)]
        return np.lib.stride_tricks.as_strided(base[start:], shape, [4 * s for s in strides]), cells

    (a, of_a), (b, of_b) = draw(), draw()
    try:
        zoo.swap(a, b)
    except opweld.ValidationError as refusal:
        assert "share" in str(refusal)
    else:
        assert len({*of_a, *of_b}) == 2 * a.size


def test_out(demo, zoo):
    x = np.arange(4.0)
    for out in (np.empty(4), np.empty(8)[::2], x.copy()[::-1]):
        assert demo.rescale(x, 2.0, out=out) is out
        assert out.tolist() == [0, 2, 4, 6]
    assert zoo.cum_sum(x[::-1], out=x).tolist() == [3, 5, 6, 6]
    outs = (*np.empty((4, 4)), np.empty(4, bool))
    assert zoo.several(x, out=outs)[1].tolist() == [9, 25, 36, 36]
    with pytest.raises(opweld.ValidationError, match=r"out must be float64\[4\], got float32\[4\]"):
        demo.rescale(x, out=np.empty(4, "f4"))
    with pytest.raises(opweld.ValidationError, match="out must be a tuple of 5"):
        zoo.several(x, out=x)
    with pytest.raises(TypeError, match="out"):
        zoo.nonzero(x, out=x)


def test_out_is_written_with_no_temporary(zoo):
    seen = []

    def watch(call):
        seen.append(call.outputs["y"].ctypes.data)
        call.run()

    out = np.empty(4)
    with opweld.fallback(watch):
        zoo.copy(np.ones(4), out=out)
    assert seen == [out.ctypes.data]


def test_views(zoo):
    x = np.arange(24).reshape(2, 3, 4)
    heads, flat, first = zoo.heads(x, 2)
    assert_array_equal(heads, x.reshape(2, 3, 2, 2).swapaxes(1, 2))
    assert_array_equal(flat, x.reshape(6, 4))
    assert_array_equal(first, x[:, :1])
    assert all(np.shares_memory(view, x) for view in (heads, flat, first))
    with pytest.raises(opweld.ValidationError, match=r"flat cannot be the view x: .*need a copy"):
        zoo.heads(x.swapaxes(0, 1), 2)


def test_rows_are_aligned_and_copied_only_if_they_must_be(zoo):
    wide = aligned(48).reshape(3, 16)
    wide[:] = np.arange(48).reshape(3, 16)
    for x, copied, pitch in ((wide[:, :5], False, 16), (wide[:, 1:6], True, 8), (wide.T, True, 8)):
        (address, *strides), y = zoo.row_facts(x)
        assert (address != x.ctypes.data, address % 32, strides) == (copied, 0, [pitch, 1])
        assert_array_equal(y, x)


def test_strict_refuses_to_copy(zoo):
    assert zoo.strict_copy(aligned(4)).tolist() == [0] * 4
    with pytest.raises(opweld.ValidationError, match=r"x is not aligned, .* declared strict"):
        zoo.strict_copy(aligned(4, offset=4))
    with pytest.raises(opweld.DispatchError, match=r"x is not contiguous, .* declared strict"):
        zoo.strict_copy(aligned(4)[::2])


def test_channels_last(zoo):
    order = np.arange(120, dtype="f4").reshape(2, 4, 5, 3).transpose(0, 3, 1, 2)
    for x in (order * 1000, np.ascontiguousarray(order * 1000)):
        y = zoo.channels_last(x)
        assert y.strides == order.strides
        assert_array_equal(y, order * 1001)


@pytest.mark.parametrize("dtype", ["i4", "i8", "u1"])
def test_index_ranges(zoo, dtype):
    x, index = np.arange(5, dtype="f4"), np.full((40, 30), 4, dtype).T
    assert (zoo.take(x, index) == 4).all()
    index[20, 1] = 5
    with pytest.raises(opweld.ValidationError) as refusal:
        zoo.take(x, index)
    assert (
        str(refusal.value)
        == "zoo.Take: index must have values in [0, N) = [0, 5), got 5 at flat index 801"
    )


def test_a_closed_range_and_an_output_of_zeros(zoo):
    for _ in range(3):  # the freed output is handed out again
        assert zoo.histogram(np.array([0, 2, 2]), 3).tolist() == [1, 0, 2]
    with pytest.raises(opweld.ValidationError, match=r"\[0, bins - 1\] = \[0, 2\], got -1"):
        zoo.histogram(np.array([-1]), 3)


def test_seeds_come_from_numpys_generator(zoo):
    x = np.ones(64)
    np.random.seed(1)
    first, second = zoo.flip(x), zoo.flip(x)
    np.random.seed(1)
    assert (first != second).any()
    assert_array_equal(zoo.flip(x), first)
    assert_array_equal(zoo.flip(x, seed=5), zoo.flip(x, seed=np.array(5)))
