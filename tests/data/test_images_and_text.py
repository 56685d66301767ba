import numpy as np
import pytest
import torch
from PIL import Image

from dasktrain.errors import DasktrainError, TrialError
from tests.data.test_tables import learned_by, predictions
from tests.training.project import own
from tests.training.samples import reviews, stripes, write_table

LEARN = {"epochs": 12, "batch_size": 8, "optimizer": {"lr": 0.01}}
QUICK = {"epochs": 1}
CNN = {"type": "cnn", "width": 4}
LSTM = {"type": "lstm", "width": 8}


def images(path, **more):
    return {"type": "images", "path": str(path), **more}


def text(path, **more):
    return {"type": "text", "path": str(path), **more}


def test_images_from_class_folders(trial, tmp_path):
    stripes(tmp_path / "train")
    stripes(tmp_path / "test", count=10, seed=1)
    (tmp_path / "train/down/.hidden.png").write_text("not a picture")
    (tmp_path / "train/down/Thumbs.db").write_text("nor this")
    data = images(tmp_path / "train", splits={"test": str(tmp_path / "test")})
    done = trial(LEARN, model=CNN, data=data).run()
    assert learned_by(done)["inputs"] == {"size": [8, 8], "channels": 1}
    assert done.evaluate().performance["test_accuracy"] >= 0.9

    large = tmp_path / "large.jpg"
    Image.open(tmp_path / "test/down/00.png").convert("RGB").resize((40, 30)).save(large)
    assert predictions(done, [large, tmp_path / "test/across/00.png"]) == ["down", "across"]


def test_a_manifest_gives_the_same_result_as_class_folders(trial, tmp_path):
    header, *rows = stripes(tmp_path / "pictures")
    folders = trial(QUICK, model=CNN, data=images(tmp_path / "pictures")).run()
    inside = images(write_table(tmp_path / "pictures/list.csv", [header, *rows]))
    windows = [header, *(["pictures\\" + file.replace("/", "\\"), kind] for file, kind in rows)]
    beside = images(write_table(tmp_path / "list.csv", windows), root=str(tmp_path / "pictures"))
    for data in (inside, beside):
        assert trial(QUICK, model=CNN, data=data).run().performance == folders.performance


def test_images_reach_a_transform_as_they_reach_the_model(trial, tmp_path):
    stripes(tmp_path / "pictures")
    arguments = {"model": CNN, "data": images(tmp_path / "pictures", size=[6, 4], channels=3)}
    sliced = trial(QUICK, **arguments).run()
    assert sliced.cache["data"].train[0][0][0].shape == (3, 6, 4)
    transformed = trial(QUICK | {"transform": own("Scale", by=1)}, **arguments).run()
    assert transformed.performance == sliced.performance


def test_sixteen_bits_give_the_same_result_as_eight(trial, tmp_path):
    stripes(tmp_path / "pictures")
    eight = trial(QUICK, model=CNN, data=images(tmp_path / "pictures")).run()
    for path in (tmp_path / "pictures").rglob("*.png"):
        Image.fromarray(np.asarray(Image.open(path)).astype(np.uint16) * 257).save(path)
    sixteen = trial(QUICK, model=CNN, data=images(tmp_path / "pictures")).run()
    assert sixteen.performance == eight.performance


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("all", "holds splits, not classes"),
        ("all/train/down", "has no class folders"),
        ("all/test", r"00\.png cannot be read as an image"),
        ("all/train/list.csv", r'list\.csv:3: there is no file "\.\./test/down/01\.png" within'),
    ],
)
def test_a_mistake_in_images_is_named(trial, tmp_path, path, message):
    header, first, *_ = stripes(tmp_path / "all/train", count=3)
    stripes(tmp_path / "all/test", count=3)
    (tmp_path / "all/test/down/00.png").write_text("not a picture")
    write_table(tmp_path / "all/train/list.csv", [header, first, ["../test/down/01.png", "down"]])
    with pytest.raises(DasktrainError, match=message):
        trial(QUICK, model=CNN, data=images(tmp_path / path)).run()


def test_text_from_a_column(trial, tmp_path):
    test = write_table(tmp_path / "test.csv", [*reviews(20, seed=1), ["Zebras: superb", "liked"]])
    data = text(write_table(tmp_path / "train.csv", reviews()), splits={"test": test})
    done = trial(LEARN, model=LSTM, data=data).run()
    scored = done.evaluate()
    assert scored.performance["test_accuracy"] >= 0.9
    assert {"superb", "."} <= set(learned_by(scored)["inputs"]["vocabulary"])
    assert "zebras" not in learned_by(scored)["inputs"]["vocabulary"]
    assert predictions(done, ["An AWFUL film.", "What a lovely plot!"]) == ["disliked", "liked"]


def test_a_word_of_a_held_out_row_is_not_in_the_vocabulary(trial, tmp_path):
    rows = [["text", "label"], *([f"word{n}", n % 2] for n in range(20))]
    done = trial(QUICK, model=LSTM, data=text(write_table(tmp_path / "t.csv", rows))).run()
    words = [f"word{row}" for row in done.cache["data"].train[0].rows.tolist()]
    assert learned_by(done)["inputs"]["vocabulary"] == ["<pad>", "<unk>", *words]
    assert len(words) == 16


def test_text_in_files_gives_the_same_result_as_in_a_column(trial, tmp_path):
    header, *rows = reviews()
    rows.sort(key=lambda row: row[1])
    listed = [["file", "label"]]
    for number, (review, label) in enumerate(rows):
        listed.append([f"{label}/{number:02}.txt", label])
        (tmp_path / "files" / label).mkdir(parents=True, exist_ok=True)
        (tmp_path / "files" / listed[-1][0]).write_text(review, encoding="utf-16")
    column = trial(QUICK, model=LSTM, data=text(write_table(tmp_path / "t.csv", [header, *rows])))
    manifest = text(write_table(tmp_path / "list.csv", listed), root=str(tmp_path / "files"))
    column.run()
    for data in (manifest, text(tmp_path / "files")):
        assert trial(QUICK, model=LSTM, data=data).run().performance == column.performance


def test_text_files_that_are_not_unicode_are_noted(trial, tmp_path):
    for number in range(12):
        (folder := tmp_path / "files" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        encoding = "cp1252" if number < 3 else "utf-8"
        (folder / f"{number:02}.txt").write_text("un café serré", encoding=encoding)
    done = trial(QUICK, model=LSTM, data=text(tmp_path / "files")).run()
    first, others = (note for note in done.cache["data"].notes if "files" in note)
    assert first.endswith("00.txt is not UTF-8, and is read as cp1252")
    assert others == "and so are 2 more files"


def test_vectors_are_copied_into_the_embedding(trial, tmp_path):
    vectors = tmp_path / "glove.txt"
    vectors.write_text("good 1 2 3\n. . . 7 7 7\nunused 0 0 0\nbad -1 -2 -3.5\n")
    data = text(write_table(tmp_path / "t.csv", reviews()), vectors=str(vectors))
    frozen = QUICK | {"optimizer": {"lr": 0}}
    done = trial(frozen, model=LSTM, data=data).run()
    vocabulary = learned_by(done)["inputs"]["vocabulary"]
    embedding = done.evaluate().record().load_model().embedding.weight
    found = embedding[[vocabulary.index("good"), vocabulary.index("bad")]]
    assert torch.equal(found, torch.tensor([[1, 2, 3], [-1, -2, -3.5]]))
    (done.folder / "model.json").unlink()  # as with weights that were copied out of their run
    (done.record().folder / "model.json").unlink()
    assert done.evaluate().performance["val_loss"] == done.performance["val_loss"]

    with pytest.raises(TrialError, match=r"3 numbers for each word, but .* embedding has 5"):
        trial(frozen, model=LSTM | {"embedding_dim": 5}, data=data).run()
    vectors.write_text("good 1 2 3\nbad 1 2\n")
    with pytest.raises(TrialError, match=r"glove\.txt:2: expected a word and 3 numbers"):
        trial(frozen, model=LSTM, data=data).run()
