import pytest
import torch
from support import EXAMPLES, leaf
from torch.testing import assert_close

import opweld


@pytest.fixture(scope="module")
def lib():
    library = opweld.load(EXAMPLES / "scatter_max")
    library.register("torch")
    return library


def inputs(rows, columns, groups):
    return leaf(rows, columns), torch.randint(groups - 1, [rows]), groups  # the last stays empty


def reference(x, index, groups):
    y, argmax = x.new_zeros(groups, x.shape[1]), torch.full((groups, x.shape[1]), -1)
    for group in index.unique():
        rows = (index == group).nonzero()[:, 0]
        y[group], argmax[group] = x[rows].amax(0), rows[x[rows].argmax(0)]
    return [y, argmax]


def test_values_on_strided_inputs_with_ties(lib, call, size):
    for rows, columns, groups in ((size, 3, 5), (7, size, 5), (size and 9, 3, size)):
        x = torch.randint(-4, 2, [columns, rows]).float().T
        args = x, torch.randint(max(groups, 1), [2 * rows])[::2], groups
        assert_close(call(lib.scatter_max, *args), reference(*args))


def test_infinities_and_nans(lib, call):
    x = torch.tensor([-torch.inf, 1, torch.nan, torch.inf, torch.nan])[:, None]
    y, argmax = call(lib.scatter_max, x, torch.tensor([0, 1, 1, 1, 1]), 2)
    assert_close(y, x[[0, 2]], equal_nan=True)
    assert argmax.tolist() == [[0], [2]]


def test_on_several_threads(lib, on_threads):
    args = torch.randn(3000, 65), torch.randint(7, [3000]), 7
    assert_close(list(on_threads(lambda: lib.scatter_max(*args))), [reference(*args)] * 3)


@pytest.mark.parametrize("rows", [0, 6])
def test_derivatives(lib, rows):
    args = inputs(rows, 2, 4)
    assert torch.autograd.gradcheck(lib.scatter_max, args, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(lib.scatter_max, args, check_fwd_over_rev=True)


def test_vmap(lib):
    x, index = torch.randn(3, 6, 2), torch.randint(4, [6])
    want = [torch.stack(ys) for ys in zip(*(reference(one, index, 4) for one in x), strict=True)]
    assert_close(torch.vmap(lambda x: lib.scatter_max(x, index, 4))(x), want)


@pytest.mark.parametrize(
    ("index", "groups", "message"),
    [([0, 3], 3, "index"), ([-1, 0], 3, "index"), ([0], 3, "N"), ([0, 0], -1, "groups")],
)
def test_refusals(lib, call, index, groups, message):
    with pytest.raises(opweld.ValidationError, match=message):
        call(lib.scatter_max, torch.ones(2, 2), torch.tensor(index), groups)


def test_opcheck(lib):
    results = torch.library.opcheck(torch.ops.scatter.scatter_max, inputs(6, 2, 4))
    assert set(results.values()) == {"SUCCESS"}


def test_a_new_number_of_groups_does_not_recompile(lib, check_compiled):
    check_compiled(lambda *args: lib.scatter_max(*args)[0], inputs(6, 2, 4), inputs(9, 3, 5))
