import mmap

from dasktrain.protocol.masking import Mask
from dasktrain.worker import uploads
from dasktrain.worker.uploads import Uploads


def sent_by(sender, open_files=()):
    return {p.name: p.data for chunks, _ in sender.batches(open_files) for p in chunks}


def test_a_rewrite_within_one_tick_of_the_clock_is_sent(tmp_path, monkeypatch):
    monkeypatch.setattr(uploads, "stamp_of", lambda status: (status.st_size,))
    monkeypatch.setattr(uploads, "file_ref", lambda name, _, *rest: uploads.FileRef(name, *rest))
    monkeypatch.setattr(uploads, "_file_system_time", lambda _: 0)  # the clock stands still
    sender = Uploads(tmp_path, Mask({}, {}))
    for text in (b"1", b"2"):
        (tmp_path / "a").write_bytes(text)
        assert sent_by(sender) == {"a": text}
    assert sent_by(sender) == {}


def test_a_file_that_changes_through_memory_is_sent(tmp_path, monkeypatch):
    monkeypatch.setattr(uploads, "_file_system_time", lambda _: 2**63)
    (tmp_path / "a").write_bytes(b"0")
    sender = Uploads(tmp_path, Mask({}, {}))
    with (tmp_path / "a").open("r+b") as file, mmap.mmap(file.fileno(), 1) as memory:
        for text in (b"1", b"2"):
            memory[:] = text
            assert sent_by(sender, ["a"]) == {"a": text}
