"""Where the rows lie. Measured from there, they keep their digits."""

import numpy as np

SAMPLE_ROWS = 1024  # their mean lies within a thirtieth of a deviation of the true one
MEDIAN_ROWS = 64  # a median sorts every column, so it looks at fewer
OUTLYING = 100  # usual distances; one nearer row moves the sample's mean by a tenth of that unit


def mean_without_outliers(x: np.ndarray) -> np.ndarray:
    """Of a sample of dense rows."""
    sample = x[:: 1 + len(x) // SAMPLE_ROWS]
    few = sample[:: 1 + len(sample) // MEDIAN_ROWS]
    distances = np.abs(sample - np.sort(few, 0)[len(few) // 2]).max(1)
    apart = np.sort(distances[distances > 0])
    return sample[distances <= OUTLYING * apart[len(apart) // 2 :][:1].sum()].mean(0)
