"""The clock of files."""

import time

from dasktrain.isolation import kernel


def test_no_file_that_is_written_later_has_an_earlier_time(tmp_path):
    for number in range(200):
        before = kernel.file_time()
        assert before <= time.time_ns()
        (file := tmp_path / str(number)).touch()
        assert file.stat().st_mtime_ns >= before
