"""Columns that vary by less than float32 can show at their size keep their differences."""

import numpy as np
import pandas as pd
import pytest

STEPS = np.tile([-2.0, 2, -1, 1, 0, 2], 20)
LABELS = np.arange(len(STEPS)) % 2


@pytest.mark.parametrize("scale", ["auto", False])
@pytest.mark.parametrize(("offset", "unit"), [(1.7e9, 1), (-3e12, 1), (48.0, 1e-7)])
@pytest.mark.parametrize("suffix", ["csv", "npz"])
def test_an_unscaled_column_keeps_its_detail(suffix, offset, unit, scale, tmp_path, fit, encode):
    path, x = tmp_path / f"data.{suffix}", offset + unit * STEPS
    if suffix == "csv":
        pd.DataFrame({"reading": x, "label": LABELS}).to_csv(path, index=False)
    else:
        np.savez(path, x=x[:, None], y=LABELS)
    result = fit(path, scale=scale)
    for features in (result.x, encode(path, result.schema), result.schema.encode(x[:, None])):
        np.testing.assert_allclose(features[:, 0] / unit, STEPS + 2, atol=1e-4)
    assert result.rows.variance == pytest.approx(x.var(), rel=1e-4)
    assert "standardised" not in result.schema.describe()


@pytest.mark.parametrize("opening", [[1.0], [np.nan], [1.0, np.nan]])
def test_a_column_that_varies_only_later_keeps_its_detail(opening, write, fit, small_blocks):
    steps = pd.Series(np.r_[np.resize(opening, len(STEPS)), STEPS])
    labels = np.tile(LABELS, 2)
    table = pd.DataFrame({"z": labels / 2, "reading": 1.7e9 + steps, "label": labels})
    result = fit(write(table.to_csv(index=False)), scale="auto")
    filled = steps.fillna(steps.mean())
    expected = (filled - filled.mean()) / filled.std(ddof=0)
    np.testing.assert_allclose(result.x, np.c_[2 * labels - 1, expected], atol=1e-5)
