import json

from alh.plugin.log_file import KEPT_FILES, LogFile


def test_rotation_keeps_whole_rows_and_the_suffix(tmp_path):
    log = LogFile(tmp_path / "new" / "requests.jsonl", size_mb=100e-6, rank=0)
    for number in range(100):
        log.write({"timestamp": number, "prompt_type": "100%\n"})
    log.close()
    oldest_first = [f"requests.{age}.jsonl" for age in range(KEPT_FILES, 0, -1)] + ["requests.jsonl"]
    assert {path.name for path in (tmp_path / "new").iterdir()} == set(oldest_first)
    lines = [line for name in oldest_first for line in (tmp_path / "new" / name).read_text().splitlines()]
    assert [json.loads(line)["timestamp"] for line in lines] == list(range(88, 100))


def test_each_rank_appends_to_its_own_file(tmp_path):
    for rank in (0, 1, 1):
        log = LogFile(tmp_path / "requests.jsonl", 1, rank)
        log.write({})
        log.close()
    contents = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert contents == {"requests.jsonl": "{}\n", "requests-rank1.jsonl": "{}\n{}\n"}


def test_a_failing_disk_warns_once_and_raises_nothing(tmp_path, caplog):
    log = LogFile(tmp_path / "requests.jsonl", 1, 0)
    log.stream.close()
    log.write({})
    log.write({})
    assert len(caplog.records) == 1
    assert "being lost" in caplog.text
