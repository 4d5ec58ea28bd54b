"""The checks that every example goes through."""

import numpy as np
import pytest
import torch


@pytest.fixture(params=[0, 1, 31, 32, 33])
def size(request):
    return request.param


@pytest.fixture(params=["numpy", "torch"])
def host(request):
    """Turns a torch tensor into one of a host's, which shares its memory and its strides."""
    return torch.Tensor.numpy if request.param == "numpy" else lambda tensor: tensor


@pytest.fixture
def call(host):
    """Calls an op in a host, with torch tensors going in and coming out."""

    def to_host(value):
        if isinstance(value, list):
            return [to_host(item) for item in value]
        return host(value) if isinstance(value, torch.Tensor) else value

    def from_host(value):
        if isinstance(value, list | tuple):
            return [from_host(item) for item in value]
        assert type(value) is type(host(torch.ones(1)))
        return torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value

    return lambda op, *args, **attrs: from_host(op(*map(to_host, args), **attrs))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def on_threads():
    """What a function returns on 1, 2 and 5 of torch's threads."""
    before = torch.get_num_threads()

    def results(function):
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            yield function()

    yield results
    torch.set_num_threads(before)


@pytest.fixture
def check_compiled():
    """Compiles a function once, and compares its results and gradients with the eager ones."""

    def outcome(function, args):
        torch.manual_seed(1)
        y = function(*args)
        leaves = [arg for arg in args if getattr(arg, "requires_grad", False)]
        return y, torch.autograd.grad(y, leaves, torch.randn_like(y)) if leaves else ()

    def check(function, *calls, backend="aot_eager"):
        torch.compiler.reset()
        compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=backend)
        for index, args in enumerate(calls):
            with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
                got = outcome(compiled, args)
            torch.testing.assert_close(got, outcome(function, args))

    return check
