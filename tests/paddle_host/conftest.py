import contextlib

import pytest
from paddle.base import core


@pytest.fixture
def auto_cast():
    """Sets what paddle.amp.auto_cast(dtype="bfloat16") does, which declines to on a CPU."""

    @contextlib.contextmanager
    def enabled():
        state = core._get_amp_attrs()
        before = state._amp_level, state._amp_dtype
        state._amp_level, state._amp_dtype = core.AmpLevel.O1, "bfloat16"
        try:
            yield
        finally:
            state._amp_level, state._amp_dtype = before

    return enabled
