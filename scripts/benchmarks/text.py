"""Text from raw CSV files. Times cover whole processes, but for those of tuning."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from measuring import timed
from processes import in_own_process, torchsvm_output
from scale import start, watched
from shared_options import add_data, add_selection

SETS = "banking77", "r8", "imdb"
NETWORK = "sentence-transformers/all-MiniLM-L6-v2"
VOCABULARY, TOPIC_WORDS, TOPIC_SHARE, WRITTEN_ROWS = 200_000, 2000, 0.1, 50_000


def files(data, name):
    return [data / "text" / name / f"{split}.csv.gz" for split in ("train", "test")]


def pipeline(train, test):
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.pipeline import make_pipeline
    from sklearn.svm import LinearSVC

    train, test = pd.read_csv(train), pd.read_csv(test)
    words = TfidfVectorizer(sublinear_tf=True, ngram_range=(1, 2), min_df=2)
    model = make_pipeline(words, LinearSVC()).fit(train.text, train.label)
    return model.score(test.text, test.label)


def fit(scratch, train, test, *options):
    out = scratch / "run"
    data = "--data.train", train, "--data.test", test, "--data.cache_dir", scratch
    _, seconds = timed(torchsvm_output, "fit", *data, "--out", out, "--overwrite", *options)
    accuracy = json.loads((out / "metrics.json").read_text())["test_accuracy"]
    return f"{100 * accuracy:.1f}% in {seconds:.1f} s"


def sets(arguments, scratch):
    for name in SETS:
        accuracy, seconds = timed(in_own_process, pipeline, *files(arguments.data, name))
        ours = fit(scratch, *files(arguments.data, name))
        print(f"{name}: torchsvm {ours}; scikit-learn {100 * accuracy:.1f}% in {seconds:.1f} s")


def write_documents(path, rows, classes):
    """20 to 100 words by Zipf's law, a tenth of them from the words of the class's topic."""
    rng = np.random.default_rng(0)
    letters = rng.integers(ord("a"), ord("z") + 1, (VOCABULARY, 6), np.uint8)
    words = letters.view("S6")[:, 0].astype(str).astype(object)
    topics = rng.integers(VOCABULARY, size=(classes, TOPIC_WORDS))
    with path.open("w") as file:
        file.write("text,label\n")
        for first in range(0, rows, WRITTEN_ROWS):
            labels = rng.integers(classes, size=min(WRITTEN_ROWS, rows - first))
            ranks = rng.random((len(labels), 100))
            own = topics[labels[:, None], (TOPIC_WORDS**ranks).astype(int) - 1]
            common = (VOCABULARY**ranks).astype(int) - 1
            chosen = words[np.where(rng.random(ranks.shape) < TOPIC_SHARE, own, common)]
            for row, length, label in zip(
                chosen, rng.integers(20, 101, len(labels)), labels, strict=True
            ):
                file.write(f"{' '.join(row[:length])},topic{label}\n")


def documents(arguments, scratch):
    for rows in (arguments.rows // 10, arguments.rows):
        for classes in (2, 20):
            write_documents(path := scratch / "documents.csv", rows, classes)
            out = scratch / "run"
            process = start(scratch, "fit", "--data.train", path, "--out", out, "--overwrite")
            seconds, megabytes = watched(process)
            metrics = json.loads((out / "metrics.json").read_text())
            print(
                f"{rows:,} documents, {classes} classes: {100 * metrics['holdout_accuracy']:.1f}% "
                f"in {seconds:.0f} s ({metrics['fit_seconds']:.0f} s training), {megabytes:.0f} MB"
            )


def embeddings(arguments, scratch):
    from sentence_transformers import SentenceTransformer
    from sklearn.linear_model import LogisticRegressionCV

    import torchsvm

    splits = files(arguments.data, "banking77")
    print(f"banking77 with MiniLM: {fit(scratch, *splits, '--network.pretrained', NETWORK)}")
    network = SentenceTransformer(NETWORK, device="cpu")
    train, test = ((network.encode(list(t.text)), t.label) for t in map(pd.read_csv, splits))
    torchsvm.SVC().fit(train[0][::50], train[1][::50] < "m")  # to finish its imports
    for name, tune in {
        "LogisticRegressionCV": LogisticRegressionCV().fit,
        "torchsvm.tune": lambda x, y: torchsvm.tune(x, y).best_estimator_,
    }.items():
        model, seconds = timed(tune, *train)
        print(f"{name}: {100 * np.mean(model.predict(test[0]) == test[1]):.1f}% in {seconds:.1f} s")


PARTS = {part.__name__: part for part in (sets, documents, embeddings)}


def add_options(parser):
    add_data(parser)
    add_selection(parser, "--parts", PARTS)
    parser.add_argument("--rows", type=int, default=1_000_000, help="of generated documents")


def run(arguments):
    for name in arguments.parts:
        with tempfile.TemporaryDirectory() as scratch:
            PARTS[name](arguments, Path(scratch))
