"""For `opweld test`: random corners would seldom make a box, and a NaN score is an error."""

import numpy as np


def nms_inputs(rng, scores, N):
    # On a grid, areas are exact in every dtype, so no overlap is on the threshold by rounding.
    corner, size = rng.integers(0, 8, (N, 2)), rng.integers(0, 6, (N, 2))
    return {"boxes": np.hstack([corner, corner + size]), "scores": np.nan_to_num(scores)}


def nms_reference(boxes, scores, threshold, limit, T):
    areas = np.prod(boxes[:, 2:] - boxes[:, :2], axis=1)
    keep = []
    for i in np.argsort(-scores, kind="stable"):
        low, high = (
            np.maximum(boxes[keep, :2], boxes[i, :2]),
            np.minimum(boxes[keep, 2:], boxes[i, 2:]),
        )
        both = np.prod(np.maximum(high - low, 0), axis=1)
        overlap = (both / (areas[keep] + areas[i] - both)).astype(T).astype(float)
        if not (overlap > threshold).any():
            keep.append(i)
    return np.array(keep[:limit], np.int64)
