import gzip
import os
import shutil

import pytest

from alh.errors import UsageError
from alh.logs.follow import BLOCK_BYTES, Position, next_block
from alh.logs.log_lines import read_rows
from alh.logs.request_log import read_log


class Follower:
    def __init__(self, path):
        self.path = path
        self.position = Position(modified_ns=0)
        self._time_s = 0

    def write(self, data, path=None):
        """Each write is a second after the last, whatever the file system's resolution."""
        with (path := path or self.path).open("ab") as file:
            file.write(data)
        self._time_s += 1
        os.utime(path, (self._time_s, self._time_s))

    def read(self):
        lines = []
        while block := next_block(self.path, self.position):
            lines, self.position = lines + block.lines, block.after
        return b"".join(lines)


@pytest.fixture
def log(tmp_path):
    return Follower(tmp_path / "log.jsonl")


def test_half_a_line_waits_for_its_end(log):
    assert log.read() == b""
    log.write(b'{"a": 1}\n{"a": "\xc3')
    assert log.read() == b'{"a": 1}\n'
    log.write(b'\xbc"}')
    assert log.read() == '{"a": "ü"}'.encode()
    log.write(b'\n{"a": 3}\n')
    assert (log.read(), log.position.line) == (b'\n{"a": 3}\n', 3)


def rename(path, old):
    path.rename(old)


def copy_and_truncate(path, old):
    shutil.copy2(path, old)
    path.write_bytes(b"")


def compress(path, old):
    archive = old.with_name(f"{old.name}.gz")
    archive.write_bytes(gzip.compress(path.read_bytes()))
    shutil.copystat(path, archive)
    path.unlink()


@pytest.mark.parametrize("rotate", [rename, copy_and_truncate, compress])
@pytest.mark.parametrize(
    "name", ["log.jsonl.{}", "log.{}.jsonl", "log.jsonl-2026010{}", "log-2026-01-0{}.jsonl"]
)
def test_each_line_comes_once_through_rotations_that_were_not_seen(log, rotate, name):
    log.write(b"1\n")
    assert log.read() == b"1\n"
    for age, line in ((2, b"2\n"), (1, b"3\n")):
        log.write(line)
        rotate(log.path, log.path.with_name(name.format(age)))
    log.write(b"4, and longer than the first file\n")
    assert log.read() == b"2\n3\n4, and longer than the first file\n"


def test_a_writer_may_go_on_in_the_renamed_file(log):
    log.write(b"1\n")
    log.read()
    old = log.path.rename(log.path.with_name("log.jsonl.1"))
    log.write(b"")
    assert log.read() == b""
    log.write(b"2\n", old)
    log.write(b"3\n")
    assert log.read() == b"2\n3\n"


def test_a_truncation_that_the_writer_missed_leaves_no_zeros(log):
    log.write(b"1\n2\n")
    log.read()
    log.path.write_bytes(b"\0\0\0\0" + b"3\n")
    assert log.read() == b"3\n"


@pytest.mark.parametrize("debris", [b"\0\0\0\0", b"x\0", b"\xff\xfe"])
def test_a_damaged_line_is_left_out_and_not_taken_for_utf_16(log, debris):
    log.write(b'{"timestamp": 1}\n' + debris + b'{"timestamp": 2}\n{"timestamp": 3}\n')
    rows = read_rows(log.path, next_block(log.path, log.position), is_first=True)
    assert [record.timestamp for record in rows.records] == [1, 3]
    [problem] = rows.problems
    assert "line 2" in problem


def test_older_files_other_logs_and_damaged_archives_are_passed_over(log):
    log.write(b"old\n", log.path.with_name("log.jsonl.2"))
    log.write(b"\x1f\x8bbroken", log.path.with_name("log.jsonl.3.gz"))
    log.write(b"1\n")
    log.position = Position(modified_ns=log.path.stat().st_mtime_ns)
    assert log.read() == b"1\n"
    log.write(b"another engine's\n", log.path.with_name("log-rank1.jsonl"))
    log.path.unlink()
    log.write(b"2\n")
    assert log.read() == b"2\n"


def test_each_csv_file_has_its_own_header(log):
    log.write(b"timestamp,error\n1,\n")
    log.read()
    log.path.rename(log.path.with_name("log.jsonl.1"))
    log.write(b"error,timestamp\n,2\n")
    block = next_block(log.path, log.position)
    assert (block.header, block.lines, block.lines_before) == (b"error,timestamp\n", [b",2\n"], 1)


@pytest.mark.parametrize(
    ("first", "later"),
    [
        (b"timestamp,ttft_s,latency_s", b"latency_s;Time Stamp"),
        (b"# timestamp,ttft_s,latency_s", b"# timestamp,latency_s,ttft_s"),
        (b"timestamp,ttft_s,latency_s", b"timestamp,latency_s,95th"),
    ],
)
def test_a_header_that_would_stop_an_analysis_is_followed(log, first, later):
    log.write(first + b"\n1,2,3\n" + later + b"\n")
    with pytest.raises(UsageError, match="line 3: this header has other columns"):
        read_log(log.path)
    assert (log.read(), log.position.header) == (b"1,2,3\n", later + b"\n")


@pytest.mark.parametrize("line", [b"2,timestamp,", b'2,"a,timestamp,b",', b"# sorted by,timestamp"])
def test_the_word_timestamp_in_a_row_or_a_comment_is_no_header(log, line):
    log.write(b"timestamp,prompt_type,error\n" + line + b"\n3,a,\n")
    assert read_log(log.path).timestamp[-1] == 3
    assert log.read() == line + b"\n3,a,\n"


def test_an_endless_line_does_not_stop_the_following(log):
    log.write(b"x" * (BLOCK_BYTES + 5) + b"\n1\n")
    assert log.read().endswith(b"x\n1\n")


@pytest.mark.parametrize("start", [b"PAR1", gzip.compress(b"1\n", mtime=0), "timestamp\n".encode("utf-16")])
def test_a_file_that_is_not_lines_is_refused(log, start):
    log.write(start)
    with pytest.raises(UsageError, match="must be JSON Lines or CSV, in UTF-8"):
        log.read()
