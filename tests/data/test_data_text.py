"""Which columns are text, and the features that they give."""

import itertools

import numpy as np
import pandas as pd
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from strings import texts

from torchsvm.data import DataError, Schema, read_data, read_training_data
from torchsvm.data.strings import stored, terms

FIRST = ["Ann", "Bob", "Carla", "Dmitri", "Eve", "Farid", "Gus", "Hana", "Ivo", "Jo"]
LAST = ["Smith", "Ito", "Rossi", "Novak", "Khan", "Berg", "Silva", "Wong", "Dubois", "Kaya"]
LAST += ["Moss", "Lind"]
NAMES = [f"{first} {last}" for first in FIRST for last in LAST]


@pytest.fixture
def table(tmp_path):
    def table(frame, name="data.csv", **options):
        frame.to_csv(tmp_path / name, index=False, **options)
        return tmp_path / name

    return table


def words_of(text):
    return list(terms.terms_by_hash(terms.Column("text", "text"), [text]).values())


def test_the_features_are_scikit_learns_tf_idf(table, fit, encode):
    train, new = texts(90), texts(12, 1)
    new.loc[0, "text"] += " unheard of"
    found = fit(table(train))
    reference = TfidfVectorizer(sublinear_tf=True, ngram_range=(1, 2), token_pattern=r"\w+")
    expected = reference.fit_transform(train.text).toarray()
    names = found.rows.strings.terms(column := found.schema.counted[0], terms.decoded(column)[0])
    order = [reference.vocabulary_[names[number]] for number in terms.decoded(column)[0]]
    np.testing.assert_allclose(found.x, expected[:, order], atol=1e-6)
    expected = reference.transform(new.text).toarray()[:, order]
    schema = Schema.from_dict(found.schema.to_dict())
    np.testing.assert_allclose(encode(table(new, "new.csv"), schema), expected, atol=1e-6)
    for rows in (new, new.text, list(new.text)):
        np.testing.assert_allclose(schema.encode(rows).toarray(), expected, atol=1e-6)
    stored_rows = read_data(table(new, "new.csv"), schema).load().x
    np.testing.assert_allclose(stored_rows.toarray(), expected, atol=1e-6)


def test_small_blocks_and_the_table_of_hashes_change_nothing(table, fit, monkeypatch, request):
    whole = fit(table(texts(90)))
    request.getfixturevalue("small_blocks")
    monkeypatch.setattr(stored, "BLOCK_BYTES", 100)
    monkeypatch.setattr(terms, "SEARCHED_ENTRIES", 0)
    np.testing.assert_array_equal(fit(table(texts(90), "again.csv")).x, whole.x)


def test_held_out_rows_teach_no_words(table):
    frame = texts(60)
    frame["text"] += [f" own{number}" for number in range(60)]
    train, held, schema = read_training_data(table(frame), holdout=0.5)
    column = schema.counted[0]
    known = train.strings.terms(column, terms.decoded(column)[0]).values()
    assert sum(term.startswith("own") for term in known) == len(train) == len(held)


def test_of_too_many_terms_the_commonest_stay(table, fit, monkeypatch):
    monkeypatch.setattr(stored, "MOST_TERMS", 30)
    found = fit(table(texts(300)))
    column = found.schema.counted[0]
    kept = found.rows.strings.terms(column, terms.decoded(column)[0]).values()
    assert len(kept) == 30
    assert not any(" " in term for term in kept)  # there are just thirty words


@pytest.mark.parametrize(
    ("name", "cells", "kind"),
    [
        ("x", texts(120).text, "text"),
        ("x", texts(120).text.str.upper(), "text"),
        ("x", list(texts(30).text) * 4, "text"),
        ("query", [name.lower() for name in NAMES], "text"),
        ("x", [f"这家店的第{name}道菜很好吃" for name in NAMES], "text"),
        ("x", NAMES, "ignored"),
        (
            "x",
            [name.replace(" ", ", Mrs. Mary (") + ")" for name in NAMES],
            "ignored",
        ),
        ("full name", [f"{name} de la cruz".lower() for name in NAMES], "ignored"),
        ("x", [f"{n} Baker Street, {name}" for n, name in enumerate(NAMES)], "ignored"),
        ("x", [name.replace(" ", ".") + "@example.org" for name in NAMES], "ignored"),
        ("item_code", [name.replace(" ", "").upper() for name in NAMES], "ignored"),
        ("comment", [f"ORD-{n:05}-X" for n in range(120)], "ignored"),
        ("x", [f"pictures/{name}.jpg" for name in NAMES], "ignored"),
        ("answer", ["I agree with all of it", "I do not agree at all"] * 60, "category"),
    ],
)
def test_names_codes_and_categories_are_no_text(table, fit, name, cells, kind):
    frame = pd.DataFrame({"size": np.arange(120) % 7 / 2, name: cells, "label": [0, 1] * 60})
    assert fit(table(frame)).kinds[name] == kind


def test_the_option_names_all_text_columns(table, fit):
    path = table(texts(120).assign(name=NAMES, size=np.arange(120) % 7))
    kinds = [fit(path, text=text).kinds for text in ("auto", "name", ["name", "text"], [])]
    assert [(k["text"] == "text", k["name"] == "text") for k in kinds] == [
        *((True, False), (False, True), (True, True), (False, False))
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Don't PANIC, Straße!", ["don", "t", "panic", "strasse"]),
        ("यह किताब अच्छी है।", ["यह", "किताब", "अच्छी", "है"]),
        ("iPhone很好。", ["iphone", "很", "好"]),
        ("كتاب، جيد", ["كتاب", "جيد"]),
        ("cafe\N{COMBINING ACUTE ACCENT} good👍", ["café", "good", "👍"]),
    ],
)
def test_words_in_other_scripts(text, words):
    assert words_of(text) == words + list(map(" ".join, itertools.pairwise(words)))


def test_cells_without_words_give_runs_of_letters(table, fit):
    rng = np.random.default_rng(0)
    cells = ["".join(rng.choice(list("ACGT"), 30)) for _ in range(40)]
    found = fit(table(pd.DataFrame({"dna": cells, "label": [0, 1] * 20})))
    reference = TfidfVectorizer(sublinear_tf=True, analyzer="char_wb", ngram_range=(2, 5))
    expected = reference.fit_transform(cells)
    np.testing.assert_allclose(found.x @ found.x.T, (expected @ expected.T).toarray(), atol=1e-5)


def test_text_stays_with_its_row(table, fit, encode, small_blocks):
    frame = texts(60).assign(size=np.arange(60) % 7, note=[""] * 30 + list(texts(30, 2).text))
    frame.loc[[3, 40], "label"] = None
    found = fit(table(frame), missing_labels="drop", text=["text", "note"])
    np.testing.assert_array_equal(found.x, encode(table(frame.dropna(), "new.csv"), found.schema))
    assert found.x[:, 0].tolist() == frame.dropna()["size"].tolist()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("new.csv", 'text\n"the soup, today"\nwe had rice; very good\n'),
        ("new.csv", '```\ntext\n"the soup, today"\nwe had rice very good\n```\n'),
        ("new.csv", "Text\r\nthe soup, today\r\nwe had rice; very good\r\n"),
        ("new.txt", 'the "soup", today\nwe had rice; very good'),
        ("new.txt", '"the soup", today\nwe had rice, very good\n'),
        ("new.txt", "id\ttext\n1\tthe soup, today\n2\twe had rice; very good\n"),
    ],
)
def test_files_of_bare_text(table, write, fit, encode, name, content):
    schema = fit(table(texts(60))).schema
    expected = schema.encode(["the soup today", "we had rice very good"]).toarray()
    np.testing.assert_array_equal(encode(write(content, name), schema), expected)


@pytest.mark.parametrize("heading", ["", "Text\n"])
def test_every_line_of_a_text_file_is_a_row(table, write, fit, encode, heading):
    schema = fit(table(texts(60))).schema
    lines = ["due 10:30", "text", "", '"soup', "# we had rice", "  ", "Total"]
    found = encode(write(heading + "\n".join(lines), "new.txt"), schema)
    np.testing.assert_array_equal(found, schema.encode(lines).toarray())


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("new.txt", "id,message\n1,the soup\n2,a race\n"),
        ("new.csv", 'message\nthe soup\n"a race, today"\nwe had some rice\n'),
    ],
)
def test_a_table_without_the_column_is_named(table, write, fit, encode, name, content):
    schema = fit(table(texts(60))).schema
    with pytest.raises(DataError, match=r"lacks the column 'text'.*'message'"):
        encode(write(content, name), schema)
