import io
import subprocess
import sys

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from sklearn.datasets import make_blobs

from torchsvm import SVC, plots

AWKWARD = ["$5 or $6", r"$\nosuch$", "_other"]
HISTORY = [{"step": 1, "violation": 2.0}, {"step": 9, "violation": 0.0, "val_accuracy": 0.9}]


def blobs(classes):
    x, y = make_blobs(90, centers=len(classes), cluster_std=0.8, random_state=0)
    return x, np.array(classes)[y]


def drawn(figure):
    """The first axes, after rendering, which is when text would be parsed as maths."""
    figure.savefig(io.BytesIO(), dpi=30)
    return figure.axes[0]


def texts(items):
    return [item.get_text() for item in items]


def ringed(ax):
    return sorted(ax.collections[-1].get_offsets().tolist())


@pytest.mark.parametrize("strategy", ["ovo", "ova", "crammer_singer"])
def test_regions_name_the_classes_and_ring_the_support_vectors(strategy):
    x, y = blobs(AWKWARD)
    svc = SVC(strategy=strategy).fit(x, y)
    ax = drawn(plots.decision_regions(svc, x, y))
    assert texts(ax.get_legend().get_texts()) == [*AWKWARD, "boundary", "margin", "support vector"]
    np.testing.assert_allclose(ringed(ax), sorted(x[svc.support_].tolist()))


def test_lines_lie_where_the_score_is_zero_and_one():
    x, y = blobs([3, 7])
    svc = SVC(kernel="linear").fit(x, y)
    ax = drawn(plots.decision_regions(svc.classifier_, x, y))
    lines = [item for item in ax.collections if getattr(item, "filled", None) is False]
    for line, score in zip(lines, [0, -1, 0, 1], strict=True):
        scores = svc.decision_function(line.get_paths()[0].vertices)
        np.testing.assert_allclose(scores, score, atol=1e-3)
    margins = svc.decision_function(x) * np.where(y == 7, 1, -1)
    assert ringed(ax) == sorted(x[margins <= plots.regions.ON_MARGIN].tolist())


def test_regions_take_their_axis_names_from_a_data_frame():
    x, y = blobs([3, 7])
    table = pd.DataFrame(x, columns=AWKWARD[:2])
    ax = drawn(plots.decision_regions(SVC().fit(table, y), table, pd.Series(y)))
    assert [ax.get_xlabel(), ax.get_ylabel()] == AWKWARD[:2]


def test_mistakes_are_named():
    x, y = blobs([3, 7])
    svc = SVC().fit(x, y)
    for message, draw, *arguments in [
        ("fitted", plots.decision_regions, SVC(), x, y),
        ("this one has 1", plots.decision_regions, SVC().fit(x[:, :1], y), x, y),
        ("n labels", plots.decision_regions, svc, x, y[1:]),
        ("label 0", plots.decision_regions, svc, x, y * 0),
        ("no record", plots.training_curves, [{"step": 1}]),
        ("3 x 3", plots.confusion_matrix, np.eye(2), AWKWARD),
        ("no candidates", plots.search_heat_map, []),
    ]:
        with pytest.raises(ValueError, match=message):
            draw(*arguments)


def test_curves_divide_the_given_axes():
    figure = Figure()
    ax, neighbour = figure.subplots(1, 2)
    assert plots.training_curves(HISTORY, ax) is figure
    top, _, bottom = drawn(figure).figure.axes
    assert top.lines[0].get_xydata().tolist() == [[1, 2], [9, 0]]
    assert bottom.lines[0].get_xydata().tolist() == [[9, 0.9]]
    assert bottom.get_position().y1 < top.get_position().y0
    assert bottom.get_position().x1 < neighbour.get_position().x0


def test_confusion_rows_are_true_classes():
    ax = drawn(plots.confusion_matrix([[3, 1, 0], [0, 4, 0], [0, 0, 0]], AWKWARD))
    assert texts(ax.get_yticklabels()) == texts(ax.get_xticklabels()) == AWKWARD
    assert {text.get_position(): text.get_text() for text in ax.texts}[1, 0] == "1"
    assert ax.images[0].get_array()[0].tolist() == [0.75, 0.25, 0]
    assert ax.get_title() == "Accuracy 87.5%"


@pytest.mark.parametrize("size", [26, 105])
def test_many_class_names_do_not_overlap(size):
    figure = plots.confusion_matrix(np.eye(size), [f"class {index}" for index in range(size)])
    figure.draw_without_rendering()
    for labels in (figure.axes[0].get_xticklabels(), figure.axes[0].get_yticklabels()):
        assert len(labels) == size
        assert not labels[0].get_window_extent().overlaps(labels[1].get_window_extent())


@pytest.mark.parametrize(("gamma", "tick"), [(0.5, "0.5"), (None, "linear")])
def test_the_best_candidate_has_all_folds(gamma, tick):
    results = [(10, 0.9, 5), (0.1, 0.99, 1), (1, 0.8, 5)]
    candidates = [{"C": c, "gamma": gamma, "accuracy": a, "folds": f} for c, a, f in results]
    ax = drawn(plots.search_heat_map(candidates))
    assert texts(ax.get_xticklabels()) == ["0.1", "1", "10"]
    assert texts(ax.get_yticklabels()) == [tick]
    assert {bool(p.get_hatch()): p.get_center()[0] for p in ax.patches} == {False: 2, True: 0}


def test_global_state_is_left_alone():
    before = dict.copy(matplotlib.rcParams)
    figure = drawn(plots.training_curves(HISTORY)).figure
    assert dict.copy(matplotlib.rcParams) == before
    assert figure.canvas.manager is None


def test_missing_extra_says_what_to_install():
    code = "import sys; sys.modules['matplotlib'] = None; import torchsvm.plots"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install ".[plot]"' in result.stderr
