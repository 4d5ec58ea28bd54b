from collections.abc import Callable
from typing import Any

import numpy as np

def configure(
    errors: dict[int, type[Exception]], dtype_named: Callable[[str], np.dtype[Any]], /
) -> None: ...
def learn_dtype(name: str, dtype: np.dtype[Any], /) -> None: ...
def make_caller(
    function: int, normalise: Callable[..., tuple[Any, ...]], /
) -> Callable[..., Any]: ...
