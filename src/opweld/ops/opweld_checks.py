"""The built-in ops in plain NumPy, for `opweld test` and `opweld bench`."""

from typing import Any

import numpy as np


def _character(q: int) -> Any:
    """The matrix of the quadratic character of i - j, modulo q."""
    squares = {i * i % q for i in range(q)}
    values = np.array([0] + [1 if i in squares else -1 for i in range(1, q)])
    return values[np.subtract.outer(range(q), range(q)) % q]


def _williamson(first_rows: str) -> Any:
    rows = [[1 if sign == "+" else -1 for sign in row] for row in first_rows.split()]
    a, b, c, d = (np.array([np.roll(row, i) for i in range(len(row))]) for row in rows)
    return np.block([[a, b, c, d], [-b, a, -d, c], [-c, d, a, -b], [-d, -c, b, a]])


def _matrix(order: int) -> Any:
    if order == 12:
        c = np.pad(_character(5), (1, 0), constant_values=1)
        c[0, 0] = 0
        return np.kron(c, [[1, 1], [1, -1]]) + np.kron(np.eye(6), [[1, -1], [-1, -1]])
    if order == 20:
        return _williamson("+---- +---- ++--+ +-++-")
    if order == 28:
        return _williamson("+------ ++----+ +-+--+- +--++--")
    if order == 40:
        p = np.pad(_character(19) + np.eye(19), (1, 0), constant_values=1)
        p[0, 1:] = -1
        return np.block([[p, p], [p, -p]])
    return np.ones((1, 1))


def hadamard_reference(x: Any, scale: float, order: int, transpose: bool) -> Any:
    width, part = x.shape[-1], 1
    while order * part < width:
        part *= 2
    y = np.zeros((*x.shape[:-1], order * part), x.dtype)
    y[..., :width] = x
    for stage in range(part.bit_length() - 1):
        a, b = y.reshape(-1, 2, 1 << stage).swapaxes(0, 1)
        a[...], b[...] = a + b, a - b
    if order > 1:
        matrix = _matrix(order).astype(x.dtype)
        y = ((matrix.T if transpose else matrix) @ y.reshape(-1, order, part)).reshape(y.shape)
    return y[..., :width] * scale


def softmax_reference(x: Any, axis: int) -> Any:
    lines = np.atleast_1d(x)
    e = np.exp(lines - lines.max(axis, keepdims=True, initial=-np.inf))
    return (e / e.sum(axis, keepdims=True)).reshape(x.shape)


def softmax_jacobian_reference(u: Any, y: Any, axis: int) -> Any:
    return (y * (u - np.atleast_1d(u * y).sum(axis, keepdims=True))).reshape(y.shape)


def rescale_reference(x: Any, scale: float, bias: float, mode: str) -> Any:
    return (x / scale if mode == "reciprocal" else x * scale) + bias


def rms_norm_reference(x: Any, weight: Any, epsilon: float) -> Any:
    squares = (x * x).sum(-1, keepdims=True)
    return x / np.sqrt(squares / max(x.shape[-1], 1) + epsilon) * weight
