"""Only three of the faults need a reference to be seen."""

import numpy as np


def narrow_attr_reference(x, scale):
    return x * scale


def masked_softmax_reference(x):
    e = np.exp(x - x.max(initial=-np.inf))
    return e / e.sum()


hides_nan_reference = masked_softmax_reference
