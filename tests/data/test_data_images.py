"""Finding images, opening them, and keeping their features."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from strings import write_images

from torchsvm.data import DataError, read_data, read_training_data, stream
from torchsvm.data.store import embeddings
from torchsvm.pretrained.images import open_image

assert_close = partial(np.testing.assert_allclose, rtol=1e-6)


class MeanColour:
    takes, width, fingerprint = "image", 3, "mean"

    def __init__(self):
        self.seen = []

    def embed(self, cells, roughly=False):
        self.seen += cells
        return mean_colours(cells)


def unscaled(found):
    return found.x * found.schema.embedding_divisors


def mean_colours(paths):
    return np.array([np.mean(open_image(path), (0, 1)) for path in paths], np.float32)


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(embeddings.PIECE_ROWS, "image", 4)
    return sorted(write_images("photos", 12), key=lambda path: (path.parent, int(path.stem)))


def test_folders_are_classes_and_clutter_is_passed_over(photos, fit, caplog):
    for name in ("red/notes.txt", "red/._0.png", "red/Thumbs.db", "__MACOSX/1.png", "labels.csv"):
        Path("photos", name).parent.mkdir(exist_ok=True)
        Path("photos", name).write_text("no image")
    Path("photos/red/old").mkdir()
    shutil.copy(photos[0], "photos/cover.png")
    shutil.copy(photos[-1], "photos/red/old/_DSC0001.PNG")
    Path("photos/red/loop").symlink_to("..")
    found = fit("photos", embedder=MeanColour())
    assert found.labels == [path.parent.name for path in photos] + ["red"]
    assert_close(unscaled(found), mean_colours([*photos, photos[-1]]))
    assert "2 other files" in caplog.text
    assert "cover.png" in caplog.text
    batches = stream("photos", found.schema, False, embedder=MeanColour(), id="file")
    assert "photos/cover.png" in np.concatenate([batch.y for batch in batches])


@pytest.mark.parametrize("source", ["photos/*/*.png", "photos/*", ["photos/blue", "photos/[gr]*"]])
def test_globs_and_lists_of_folders(photos, fit, source):
    assert fit(source, embedder=MeanColour()).labels == [path.parent.name for path in photos]


def test_a_table_of_paths_and_a_folder_serve_each_other(photos, fit, write, encode):
    rows = [f"{path.parent.name};..\\{path};{n % 2}" for n, path in enumerate(photos)]
    table = write("\n".join(["Label;Photo;size", *rows]), "lists/all.csv")
    by_table = fit(table, embedder=MeanColour(), ignore="size")
    by_folder = fit("photos", embedder=MeanColour())
    for found in (by_table, by_folder):
        for source in (table, "photos"):
            np.testing.assert_array_equal(
                encode(source, found.schema, embedder=MeanColour()), found.x
            )
            assert read_data(
                source, found.schema, embedder=MeanColour()
            ).load().y.tolist() == sorted([0, 1, 2] * 4)
    beside = fit(table, embedder=MeanColour())
    assert beside.x[:, 1:].var(0).sum() == pytest.approx(beside.x[:, 0].var(), rel=1e-4)


def test_only_new_and_changed_images_are_extracted(photos, fit):
    fit("photos", embedder=MeanColour())
    shutil.copy(photos[-1], photos[0])
    shutil.copy(photos[5], "photos/red/99.png")
    photos[1].unlink()
    found = fit("photos", embedder=(second := MeanColour()))
    assert second.seen == list(map(os.path.abspath, [photos[0], "photos/red/99.png"]))
    assert_close(unscaled(found), mean_colours([photos[0], *photos[2:], photos[5]]))
    (other := MeanColour()).fingerprint = "other weights"
    fit("photos", embedder=other)
    assert len(other.seen) == 12


def test_a_broken_image_is_named_and_the_work_before_it_is_kept(photos, fit, cache):
    content = photos[-1].read_bytes()
    photos[-1].write_bytes(content[: len(content) // 2])
    with pytest.raises(DataError, match=f"{photos[-1]} cannot be read as an image"):
        fit("photos", embedder=MeanColour())
    for file in (
        *cache.rglob("keys"),
        *cache.rglob("*/values"),
    ):  # as a kill in a write leaves them
        if (file.parent / "keys").exists():
            file.write_bytes(file.read_bytes() + b"abc")
    photos[-1].write_bytes(content)
    assert_close(unscaled(fit("photos", embedder=(second := MeanColour()))), mean_colours(photos))
    assert len(second.seen) == 4


def test_readers_side_by_side_share_the_work(photos):
    networks = [MeanColour() for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        read = list(pool.map(lambda one: read_training_data("photos", embedder=one), networks))
    assert sum(len(one.seen) for one in networks) == 12
    for rows, _, schema in read:
        assert_close(rows.load().x * schema.embedding_divisors, mean_colours(photos))


def test_features_go_with_their_images(photos, fit, cache, write):
    fit("photos", embedder=MeanColour())
    shutil.rmtree("photos")
    fit(write("x,label\n1,a\n2,b\n"))
    assert not list(cache.rglob("keys"))


def test_mistakes_are_named(photos, fit, write):
    with pytest.raises(DataError, match=r"is an image.*--network\.pretrained"):
        fit("photos")
    with pytest.raises(DataError, match=r"line 3, column 'file'.*no file 'gone\.png'"):
        fit(write(f"file,label\n{photos[0]},a\ngone.png,b\n"), embedder=MeanColour())
    with pytest.raises(DataError, match="Set `image`"):
        fit(write("x,label\n1,a\n2,b\n"), embedder=MeanColour())
    for split in ("Train", "test"):
        shutil.copytree("photos", f"both/{split}")
    with pytest.raises(DataError, match="both training and test"):
        fit("both", embedder=MeanColour())


def test_every_way_of_saving_gives_the_same_picture(tmp_path):
    shades = np.tile(np.uint8([[0, 60, 120, 255]]), (2, 1))
    grey, upright = Image.fromarray(shades), Image.Exif()
    upright[0x0112] = 6
    clear = np.dstack([shades * (shades < 255)] * 3 + [(shades < 255) * np.uint8(255)])
    saves = {
        "grey.png": (grey, {}),
        "palette.gif": (grey.convert("P"), {}),
        "deep.png": (Image.fromarray(shades.astype(np.uint16) * 257), {}),
        "float.tif": (Image.fromarray(np.float32(shades / 255)), {}),
        "cmyk.tif": (grey.convert("CMYK"), {}),
        "alpha.png": (Image.fromarray(clear), {}),
        "keyed.png": (
            Image.fromarray(np.where(shades == 255, np.uint8(7), shades)),
            {"transparency": 7},
        ),
        "turned.png": (grey.transpose(Image.Transpose.ROTATE_90), {"exif": upright}),
    }
    for name, (image, options) in saves.items():
        image.save(tmp_path / name, **options)
        np.testing.assert_array_equal(open_image(tmp_path / name), np.dstack([shades] * 3), name)


def test_no_feature_drowns_the_others(photos, fit):
    class Lopsided(MeanColour):
        def embed(self, cells, roughly=False):
            return mean_colours(cells) * np.float32([1000, 1, 0.001])

    loud, usual, faint = fit("photos", embedder=Lopsided()).x.std(0)
    assert loud == pytest.approx(usual, rel=1e-4)
    assert faint < usual / 100
