"""The kinds of TensorBoard event that a trial's file holds, each as the bytes of its record.

They go through TensorBoard's `RecordWriter`. Its `EventFileWriter` would start a thread for each
trial, and choose the file's name itself.
"""

from __future__ import annotations

import io
import json
from collections.abc import Mapping
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.plugins.hparams import api_pb2, metadata
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from tensorboard.summary.writer.record_writer import RecordWriter


def opening(time: float) -> bytes:
    """A file's first records. They tell a reader to forget the trial's earlier files."""
    version = Event(wall_time=time, file_version="brain.Event:2")
    start = Event(wall_time=time, session_log=SessionLog(status=SessionLog.START))
    return _record(version) + _record(start)


def scalars(time: float, step: int, values: Mapping[str, float]) -> bytes:
    event = Event(wall_time=time, step=step)
    for tag, value in values.items():
        event.summary.value.add(tag=_utf_8(tag), simple_value=value)
    return _record(event)


def hparams(time: float, values: Mapping[str, Any]) -> bytes:
    data = HParamsPluginData()
    data.session_start_info.start_time_secs = time
    for key, value in values.items():
        entry = data.session_start_info.hparams[_utf_8(key)]
        if isinstance(value, bool):
            entry.bool_value = value
        elif isinstance(value, float) or (isinstance(value, int) and abs(value) <= 2**53):
            entry.number_value = value
        else:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            entry.string_value = _utf_8(text)
    return _hparams_record(time, metadata.SESSION_START_INFO_TAG, data)


def ending(time: float, *, failed: bool) -> bytes:
    data = HParamsPluginData()
    data.session_end_info.status = api_pb2.STATUS_FAILURE if failed else api_pb2.STATUS_SUCCESS
    data.session_end_info.end_time_secs = time
    return _hparams_record(time, metadata.SESSION_END_INFO_TAG, data)


def _hparams_record(time: float, tag: str, data: Any) -> bytes:
    event = Event(wall_time=time)
    about = metadata.create_summary_metadata(data)
    event.summary.value.add(tag=tag, metadata=about, tensor=metadata.NULL_TENSOR)
    return _record(event)


def _utf_8(text: str) -> str:
    """`text` with its lone surrogates escaped.

    An undecodable file name has lone surrogates, and protocol buffers refuse them.
    """
    return text.encode(errors="backslashreplace").decode()


def _record(event: Any) -> bytes:
    record = io.BytesIO()
    RecordWriter(record).write(event.SerializeToString())
    return record.getvalue()
