"""Linear fits: the objective on hard rows, time on text beside LinearSVC, and the memory budget."""

import numpy as np
import pandas as pd
from measuring import PeakMemory, geometric_mean, timed, warm_up
from processes import in_own_process
from scipy import optimize, sparse
from shared_options import add_data, add_selection
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import log_loss
from sklearn.svm import LinearSVC

from torchsvm import SVC

REPEATS = 15  # of a timing on text, whose median is reported
WIDTHS = 0.1, 0.01, 0.001  # of the reference's smoothing; the last is within 0.05% of the hinge
WORDS = 2000


def rare(rows, rng, share=0.001):
    y = rng.random(rows) < share
    return rng.standard_normal((rows, 20), np.float32) + np.float32(0.9) * y[:, None], y


def cauchy(rows, rng):
    x = rng.standard_cauchy((rows, 10)).astype(np.float32)
    return x, x @ np.linspace(-1, 1.3, 10) > rng.normal(size=rows)


def counts(rows, rng):
    """Documents of very different lengths, with Zipf's word counts."""
    y = rng.integers(2, size=rows)
    row = np.arange(rows, dtype=np.int32).repeat(np.ceil(rng.lognormal(3.3, 1, rows)).astype(int))
    used = (WORDS ** rng.random(len(row))).astype(np.int32)
    used = np.where((rng.random(len(row)) < 0.2) & (used > 20), used // 2 * 2 + y[row], used)
    entries = np.ones(len(row), np.float32), (row, used.astype(np.int32))
    return sparse.csr_array(entries, (rows, WORDS)), y > 0


def objective(point, x, y):
    margins = (x @ point[:-1] + point[-1]) * (2.0 * y - 1)
    return point[:-1] @ point[:-1] / 2 + np.maximum(1 - margins, 0).sum()


def optimum(point, x, y):
    """Newton's method on ever sharper hinges, in float64 and without torchsvm."""
    rows = sparse.diags(2.0 * y - 1) @ sparse.hstack(
        [sparse.csr_array(x), np.ones((len(y), 1))], "csr"
    )
    penalty = np.r_[np.ones(x.shape[1]), 1e-9]
    for width in WIDTHS:
        for _ in range(100):
            short = (1 - rows @ point) / width
            gradient = penalty * point - short.clip(0, 1) @ rows
            band = rows[np.flatnonzero((short > 0) & (short < 1))]
            step = -np.linalg.solve((band.T @ band).toarray() / width + np.diag(penalty), gradient)
            if -gradient @ step < 1e-7 * width * short.clip(0).sum():
                break
            terms = short, rows @ step, width, penalty * step, point, step
            point = point + step * (
                optimize.brentq(slope, 0, 1, terms) if slope(1, *terms) > 0 else 1
            )
    return point


def slope(length, short, change, width, penalised, point, step):
    return (
        penalised @ (point + length * step) - (short - length / width * change).clip(0, 1) @ change
    )


def hard_rows(arguments):
    for make in (rare, cauchy, counts):
        for rows in arguments.rows:
            rng = np.random.default_rng(arguments.seed)
            x, y = make(rows, rng)
            svc, seconds = timed(SVC(kernel="linear").fit, x, y)
            found = np.r_[sparse.csr_array(svc.coef_).toarray()[0], svc.intercept_]
            best = optimum(found, x, y)
            excess = objective(found, x, y) / objective(best, x, y) - 1
            line = (
                f"{make.__name__}, {rows:,} rows: {excess:.3%} over the optimum in {seconds:.2f} s"
            )
            if make is rare:
                positives = rare(20_000, rng, 1)[0]
                ours, theirs = (np.mean(positives @ p[:-1] + p[-1] > 0) for p in (found, best))
                line += f"; recall {ours:.3f}, the optimum's {theirs:.3f}"
            print(line, flush=True)


def text(arguments):
    ratios = []
    for name in ("banking77", "r8", "imdb"):
        folder, words = arguments.data / "text" / name, TfidfVectorizer(sublinear_tf=True)
        train, test = (pd.read_csv(folder / f"{split}.csv.gz") for split in ("train", "test"))
        x, x_test = words.fit_transform(train["text"]), words.transform(test["text"])
        models = SVC(kernel="linear", strategy="ova", loss="squared_hinge"), LinearSVC()
        y = train["label"].to_numpy()
        times = [[timed(model.fit, x, y)[1] for model in models] for _ in range(REPEATS)]
        ours, theirs = np.median(times, 0)
        accuracy = " / ".join(f"{model.score(x_test, test['label']):.2%}" for model in models)
        loss = log_loss(test["label"], models[0].predict_proba(x_test))
        ratios.append(theirs / ours)
        print(f"{name}: {ours:.3f} / {theirs:.3f} s, {accuracy}, log loss {loss:.3f}", flush=True)
    print(f"{geometric_mean(ratios):.2f} times as fast as LinearSVC")


def wide_fit(megabytes):
    warm_up("torchsvm")
    rng = np.random.default_rng(0)
    x = rng.standard_normal((21_000, 4000), np.float32)
    y = x[:, :50].sum(1) > rng.normal(0, 3, len(x))
    with PeakMemory() as gauge:
        _, seconds = timed(SVC(kernel="linear", memory_mb=megabytes).fit, x, y)
    return f"21,000 x 4,000, memory_mb={megabytes}: {gauge.megabytes:.0f} MB, {seconds:.1f} s"


def memory(arguments):
    print(in_own_process(wide_fit, 100), flush=True)


TASKS = {task.__name__: task for task in (hard_rows, text, memory)}


def add_options(parser):
    add_data(parser)
    add_selection(parser, "--tasks", TASKS)
    parser.add_argument("--rows", type=int, nargs="+", default=[20_001, 1_000_000])
    parser.add_argument("--seed", type=int, default=0)


def run(arguments):
    warm_up("torchsvm")
    for task in arguments.tasks:
        TASKS[task](arguments)
