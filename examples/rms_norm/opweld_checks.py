"""For `opweld test`."""

import numpy as np


def rms_norm_reference(x, weight, epsilon, N):
    mean_square = (x * x).sum(-1, keepdims=True) / max(N, 1)
    return x / np.sqrt(mean_square + epsilon) * weight
