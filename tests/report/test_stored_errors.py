"""An older watch of a log holds its errors whole, and they may quote a prompt."""

import msgspec
import pytest
from msgspec.structs import replace

from alh import api
from alh.model.records import WATCHED, RequestRecord, Role, Scrape
from tests.store.sample_runs import store, traffic

ERROR = "HTTP 500: cannot render 'my salary is'"
WATCH = {WATCHED: "log", "policy": {}}


@pytest.mark.parametrize("failures", [1, 300])
def test_no_report_quotes_a_stored_error(tmp_path, failures):
    records = traffic()
    records[-failures:] = [replace(record, error=ERROR) for record in records[-failures:]]
    files = {form: tmp_path / form for form in ("html", "junit", "markdown")}
    verdict = api.analyze(store(tmp_path / "run", records, workload=WATCH), **files)
    texts = [msgspec.json.encode(verdict).decode(), *(path.read_text() for path in files.values())]
    assert not any("salary" in text for text in texts)
    assert failures == 1 or all("HTTP 500" in text for text in texts)


def test_nor_does_a_page_about_a_watchs_sentinels(tmp_path):
    failed = [RequestRecord(timestamp=at, role=Role.SENTINEL, error=ERROR) for at in range(1, 99)]
    [finding] = api.analyze(store(tmp_path, [Scrape(observed_at=0), *failed], workload=WATCH)).findings
    assert finding.message.endswith("The last: HTTP 500")
