"""Keeping the detail of columns such as timestamps, which float32 would round away."""

import numpy as np

from torchsvm.data.store.files import StoreWriter

_FAR = 1000  # spans from zero; a column so far out keeps only four of float32's seven digits


class Origins:
    """What is subtracted from each column before it is stored, decided once the column varies."""

    def __init__(self, width: int, writer: StoreWriter) -> None:
        self.values = np.zeros(width)
        self._writer = writer
        self._undecided = np.arange(width)
        self._constants = np.full(width, np.nan)  # the one value of each, so far

    def subtract(self, raw: np.ndarray) -> np.ndarray:
        """From the rows that the writer gets next."""
        columns, before = self._undecided, self._constants
        values = raw[:, columns]
        low, high = np.fmin(before, np.fmin.reduce(values)), np.fmax(before, np.fmax.reduce(values))
        varies = low < high
        for index in np.flatnonzero(varies & (_FAR * (high - low) < np.abs(low))):
            self.values[columns[index]] = low[index]
            if not np.isnan(before[index]):
                self._writer.overwrite_column(int(columns[index]), before[index] - low[index])
        self._undecided, self._constants = columns[~varies], low[~varies]
        return raw - self.values if self.values.any() else raw
