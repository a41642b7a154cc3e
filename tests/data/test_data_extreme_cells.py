import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from torchsvm.data import Schema


def table(write, values, **others):
    columns = {"v": values, **others, "label": np.arange(len(values)) % 2}
    return write(pd.DataFrame(columns).to_csv(index=False))


@pytest.mark.parametrize("rows", [100, 20_000])
@pytest.mark.parametrize("planted", [[-9999, -9999], [9_999_999], [-999, 99_999, 3e30]])
def test_extreme_cells_are_kept_but_do_not_set_the_scale(fit, write, rows, planted):
    rng = np.random.default_rng(0)
    values = rng.normal(10, 1, rows)
    usual = values[len(planted) + 1 :]
    values[: len(planted) + 1] = [np.nan, *planted]
    result = fit(table(write, values, town=rng.choice(["Oslo", "Rome"], rows)), scale=True)
    column = result.schema.columns[0]
    assert (column.fill, column.shift) == pytest.approx((usual.mean(), usual.mean()))
    assert column.scale == pytest.approx(usual.std(), rel=0.03)
    assert result.x[1, 0] == pytest.approx((planted[0] - column.shift) / column.scale)
    assert f"1 missing, filled with the mean, {len(planted)} extreme value" in column.note
    assert "`missing`" in result.schema.describe()
    result.x[1 : len(planted) + 1, 0] = 0
    assert result.rows.variance == pytest.approx(result.x.var(), rel=1e-3)


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng, n: rng.lognormal(5, 2, n),
        lambda rng, n: rng.standard_t(2, n),
        lambda rng, n: rng.lognormal(8, 2, n) * (rng.random(n) < 0.04),
        lambda rng, n: np.where(rng.random(n) < 0.96, 999, rng.integers(0, 27, n)),
        lambda rng, n: 1.0 * (rng.random(n) < 0.01),
        lambda rng, n: rng.normal(size=n) + 1000 * (rng.random(n) < 0.3),
    ],
)
def test_heavy_tails_and_rare_values_set_the_scale(fit, write, draw):
    values = draw(np.random.default_rng(0), 2000)
    column = fit(table(write, values), scale=True).schema.columns[0]
    assert (column.scale, column.note) == (pytest.approx(values.std(), rel=1e-5), "")


@pytest.mark.parametrize("width", [10, 200])
@pytest.mark.parametrize("scale", ["auto", True])
def test_one_cell_changes_no_scaling_of_plain_numbers(fit, write, width, scale):
    rng = np.random.default_rng(0)
    x = rng.integers(1, 9, (1500, width)) * (rng.random((1500, width)) < 6 / width)

    def read():
        rows = map(sparse.coo_array, x[:, None])
        entries = (
            " ".join(map("{}:{}".format, row.col + 1, row.data, strict=True)) for row in rows
        )
        text = "".join(f"{i % 2} {row}\n" for i, row in enumerate(entries))
        return fit(write(text, f"{x.max()}.svm"), scale=scale)

    x[0, 3] = 0
    clean = read()
    x[0, 3] = 9_999_999
    dirty = read()
    assert dirty.schema.is_sparse == (width == 200)
    assert dirty.schema.scale == pytest.approx(clean.schema.scale, rel=0.01)
    assert dirty.rows.variance == pytest.approx(clean.rows.variance, rel=0.01)
    assert "column 4: 1 extreme value, such as 9999999" in dirty.schema.describe()
    assert Schema.from_dict(dirty.schema.to_dict()) == dirty.schema
