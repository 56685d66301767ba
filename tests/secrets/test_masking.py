"""Made-up secrets in logs, messages and files, and on their way to a node."""

import hashlib
import io
import json
import pickle
import random
import urllib.parse
import zipfile

import numpy as np
import pytest
from cryptography.fernet import InvalidToken

from dasktrain.protocol.attempt_types import Outcome, Report
from dasktrain.protocol.masking import Mask, MaskedStream
from dasktrain.protocol.runner_messages import Ended
from dasktrain.protocol.variables import KeyPair
from dasktrain.worker import uploads
from dasktrain.worker.uploads import Uploads

VALUE = "made-up/Value+0123456789=made"
STARS = "*" * len(VALUE)
MASK = Mask({"KEY": VALUE}, {})


def uploaded(folder, mask=MASK):
    sender, files = Uploads(folder, mask), {}
    for chunk in (chunk for chunks, _ in sender.batches(()) for chunk in chunks):
        assert chunk.offset == len(files.setdefault(chunk.name, b""))
        files[chunk.name] += chunk.data
    sums = {name: (len(data), hashlib.sha256(data).hexdigest()) for name, data in files.items()}
    assert {name: (file.size, file.sha256) for name, file in sender.manifest.items()} == sums
    return files


def a_text(draw):
    """With the value, near misses of it, and values that overlap, and the text as masked."""
    words = {VALUE: STARS, "made-up ": "made-up ", "mad\n": "mad\n", "x" * 40: "x" * 40}
    words[VALUE + VALUE.removeprefix("made")] = "*" * (2 * len(VALUE) - 4)
    chosen = draw.choices(list(words), k=draw.randrange(8))
    return " ".join(chosen).encode(), " ".join(map(words.get, chosen)).encode()


def test_a_log_is_masked_wherever_its_chunks_end():
    for draw in map(random.Random, range(300)):
        (text, expected), stream = a_text(draw), MaskedStream(MASK)
        source = io.BytesIO(text)
        parts = iter(lambda: source.read(draw.randint(1, 40)), b"")  # noqa: B023
        assert b"".join(map(stream.feed, parts)) + stream.flush() == expected


def test_a_log_holds_back_only_what_may_begin_a_secret():
    assert MaskedStream(MASK).feed(b"epoch 1\nmade-up/V") == b"epoch 1\n"


def test_a_file_is_masked_wherever_its_chunks_end(tmp_path, monkeypatch):
    for draw in map(random.Random, range(300)):
        monkeypatch.setattr(uploads, "CHUNK_BYTES", draw.randint(len(VALUE) + 12, 70))
        text, expected = a_text(draw)
        (tmp_path / "dump").write_bytes(text)
        assert uploaded(tmp_path) == {"dump": expected}
        assert (tmp_path / "dump").read_bytes() == text


def test_other_spellings_single_lines_and_a_cut_value_are_masked():
    value = 'first "line" of it\nsecond\\line of it\n'
    mask = Mask({"KEY": value}, {})
    texts = (json.dumps(value), repr(value), urllib.parse.quote(value, safe=""), value)
    for text in (*texts, value.splitlines()[1]):
        assert "line" not in mask.text(f"it is {text}")
    assert MASK.text(f"it is {VALUE[:20]}") == f"it is {STARS[:20]}"


def test_a_short_value_is_masked_in_texts_and_in_files_only_after_its_name(tmp_path):
    mask = Mask({"PIN": "loss"}, {})
    assert mask.message(Report(1, {"loss": 1.0})).metrics == {"loss": 1.0}
    assert mask.text("KeyError: 'loss'") == "KeyError: '****'"
    (tmp_path / "dump").write_text('{"loss": 1}\nPIN=loss\n')
    assert uploaded(tmp_path, mask) == {"dump": b'{"loss": 1}\n********\n'}


def test_a_message_loses_the_value_and_so_does_an_inherited_credential():
    mask = Mask({"KEY": VALUE}, {"HF_TOKEN": "made-up-too", "HOME": "/home/someone"})
    outcome = Outcome({VALUE: 1.0}, error=f"401 {VALUE} made-up-too /home/someone")
    masked = mask.message(Ended(outcome, spent=True)).outcome
    assert masked == Outcome({STARS: 1.0}, error=f"401 {STARS} *********** /home/someone")


def test_a_secret_of_digits_is_no_metric():
    report = Mask({"PIN": "12345678"}, {}).message(Report(1, {"PIN": 12345678.0, "n": 5.0}))
    assert str(report.metrics) == "{'PIN': nan, 'n': 5.0}"


def test_masked_checkpoints_still_load_and_others_keep_their_bytes(tmp_path):
    import torch

    torch.save({"token": VALUE, "w": torch.arange(5.0)}, tmp_path / "last.pt")
    torch.save({"w": torch.arange(5.0)}, tmp_path / "clean.pt")
    np.savez_compressed(tmp_path / "a.npz", token=np.bytes_(VALUE), w=np.arange(3))
    (tmp_path / f"{VALUE.replace('/', '%2F').replace('+', '%2B').replace('=', '%3D')}.txt").touch()
    (tmp_path / "a.pkl").write_bytes(pickle.dumps([VALUE, 1]))
    (tmp_path / "torn.pt").write_bytes((tmp_path / "last.pt").read_bytes()[:600])
    files = uploaded(tmp_path)
    assert not any(VALUE.encode() in data or "Value" in name for name, data in files.items())
    assert files["clean.pt"] == (tmp_path / "clean.pt").read_bytes()
    assert zipfile.ZipFile(io.BytesIO(files["last.pt"])).testzip() is None
    state = torch.load(io.BytesIO(files["last.pt"]))
    assert (state["token"], state["w"].tolist()) == (STARS, [0, 1, 2, 3, 4])
    arrays = np.load(io.BytesIO(files["a.npz"]))
    assert (arrays["token"].item(), arrays["w"].tolist()) == (STARS.encode(), [0, 1, 2])
    assert pickle.loads(files["a.pkl"]) == [STARS, 1]


def test_only_the_node_that_asked_can_read_the_secrets():
    node, secrets = KeyPair(), {"KEY": VALUE, "BYTES": "\udcff"}
    message = KeyPair().encrypt(secrets, node.public)
    assert node.decrypt(message) == secrets
    with pytest.raises(InvalidToken):
        KeyPair().decrypt(message)
