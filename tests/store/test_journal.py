import os
import pickle

import pytest

from dasktrain.core.state import events
from dasktrain.store import journal
from dasktrain.store.journal import DamagedReports, JournalReader, JournalWriter, frame

EVENTS = [events.Reported(number=0, time=1.0, epoch=n, metrics={"loss": 0.5}) for n in range(3)]


@pytest.fixture
def path(tmp_path):
    writer = JournalWriter(tmp_path / ".reports", "step", 0)
    for event in EVENTS:
        writer.append(event)
    writer.close()
    return writer.path


def test_a_reader_follows_a_growing_file(path):
    reader = JournalReader(path, "step")
    assert reader.read() == EVENTS
    JournalWriter(path, "step", reader.offset).append(EVENTS[0])
    assert (reader.read(), reader.read()) == (EVENTS[:1], [])


@pytest.mark.parametrize("tail", [b"\x07", bytes(500), b"garbage" * 9, frame(b"x" * 99)[:-1]])
def test_a_torn_end_is_dropped_and_written_over(path, tail):
    path.write_bytes(path.read_bytes() + tail)
    reader = JournalReader(path, "step")
    assert reader.read() == EVENTS
    writer = JournalWriter(path, "step", reader.offset)
    writer.append(EVENTS[0])
    assert writer.dropped == len(tail)
    assert JournalReader(path, "step").read() == EVENTS + EVENTS[:1]


def test_any_wrong_byte_before_the_last_event_is_an_error_that_names_the_place(path):
    content = path.read_bytes()
    last = content.rindex(b"\x80\x05") - 12
    for position in range(last):
        damaged = bytearray(content)
        damaged[position] ^= 0x40
        path.write_bytes(damaged)
        with pytest.raises(
            DamagedReports, match=r"\.reports: (damaged at byte|has format version)"
        ):
            JournalReader(path, "step").read()


def test_a_file_that_names_a_function_is_refused_without_running_it(path, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path.write_bytes(path.read_bytes() + frame(pickle.dumps(("Reported", Trap()), 5)))
    with pytest.raises(DamagedReports, match=r"it names posix\.mkdir"):
        JournalReader(path, "step").read()
    assert not (tmp_path / "ran").exists()


def test_only_plain_data_can_be_written(path):
    with pytest.raises(TypeError, match="plain data"):
        JournalWriter(path, "step", 0).append(events.GpusSettled(gpus=path))


def test_an_older_format_is_read_and_raised_by_a_writer_and_a_newer_one_is_refused(
    path, monkeypatch
):
    with monkeypatch.context() as later_release:
        later_release.setattr(journal, "FORMAT_VERSION", journal.FORMAT_VERSION + 1)
        reader = JournalReader(path, "step")
        assert reader.read() == EVENTS
        JournalWriter(path, "step", reader.offset).append(EVENTS[0])
        assert JournalReader(path, "step").read() == EVENTS + EVENTS[:1]
    with pytest.raises(DamagedReports, match="install a newer dasktrain"):
        JournalReader(path, "step").read()
