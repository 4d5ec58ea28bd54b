import pytest
import torch
from support import EXAMPLES
from torch.testing import assert_close

import opweld


@pytest.fixture(scope="module")
def lib():
    library = opweld.load(EXAMPLES / "nms")
    library.register("torch")
    return library


def inputs(count, dtype=torch.float32):
    """On a small grid, so that there are ties and boxes with no area."""
    corners = torch.randint(4, [2, count])
    boxes = torch.cat([corners, corners + torch.randint(6, [2, count])]).to(dtype).T
    return boxes, torch.randint(9, [2 * count]).to(dtype)[::2]


def reference(boxes, scores, threshold=0.5):
    cells = [
        {(x, y) for x in range(x1, x2) for y in range(y1, y2)}
        for x1, y1, x2, y2 in boxes.long().tolist()
    ]
    keep = []
    for i in sorted(range(len(cells)), key=lambda i: -scores[i]):
        if all(len(cells[i] & cells[j]) <= threshold * len(cells[i] | cells[j]) for j in keep):
            keep.append(i)
    return torch.tensor(keep, dtype=torch.int64)


@pytest.mark.parametrize("threshold", [0.0, 0.25, 1.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_values_on_strided_inputs(lib, call, size, threshold, dtype):
    args = (*inputs(size, dtype), threshold)
    assert_close(call(lib.nms, *args), reference(*args))


@pytest.mark.parametrize("limit", [0, 3, 99])
def test_a_limit(lib, call, limit):
    args = inputs(33)
    assert_close(call(lib.nms, *args, limit=limit), reference(*args)[:limit])


def test_autocast_widens(lib):
    args = inputs(33, torch.bfloat16)
    with torch.autocast("cpu"):
        assert_close(lib.nms(*args), reference(*args))


@pytest.mark.parametrize(
    ("shape", "attrs", "message"),
    [
        ((3, 5), {}, "boxes"),
        ((2, 4), {}, "scores"),
        ((3, 4), {"threshold": float("nan")}, "threshold"),
        ((3, 4), {"limit": -1}, "limit"),
    ],
)
def test_refusals(lib, call, shape, attrs, message):
    with pytest.raises(opweld.ValidationError, match=message):
        call(lib.nms, torch.ones(shape), torch.ones(3), **attrs)


def test_a_nan_score_fails(lib, call):
    with pytest.raises(opweld.KernelError, match=r"scores\[1\] is NaN"):
        call(lib.nms, torch.ones(2, 4), torch.tensor([0, torch.nan]))


@pytest.mark.parametrize("limit", [None, 3])
def test_opcheck(lib, limit):
    results = torch.library.opcheck(torch.ops.detection.nms, (*inputs(9), 0.5, limit))
    assert set(results.values()) == {"SUCCESS"}


def test_compile(lib, check_compiled):
    def best(boxes, scores):
        return boxes[lib.nms(boxes, scores, 0.25, limit=10)]

    check_compiled(best, inputs(9), inputs(33))
