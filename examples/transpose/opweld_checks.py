def transpose_reference(x):
    return x.swapaxes(-1, -2).copy()
