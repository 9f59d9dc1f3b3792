import json
import os
import re
import shutil
import subprocess
from urllib.parse import unquote

import pytest
from msgspec.structs import replace

from alh.model.records import RequestRecord
from alh.model.verdict import Outcome, RequestCounts
from alh.report.html import render_html
from alh.report.markdown import render_markdown
from alh.report.wording import printable
from tests.report.sample_verdicts import full_run, timeline_of, verdict_on
from tests.store.sample_runs import AWKWARD_NAMES, START, run_info, traffic

NAMES = [*AWKWARD_NAMES, "long" * 200, *(f"type-{i}" for i in range(43))]
# The report forbids scripts, so a page around it does the looking.
INSPECTOR = """<iframe src="report.html" width="1280" height="900"></iframe><script>
onload = () => {
  const page = frames[0].document, all = query => [...page.querySelectorAll(query)];
  const inked = image => {
    const canvas = document.createElement("canvas").getContext("2d");
    canvas.drawImage(image, 0, 0, 300, 150);
    return canvas.getImageData(0, 0, 300, 150).data.some(Boolean);
  };
  document.body.textContent = encodeURIComponent(JSON.stringify({
    title: page.title,
    heading: page.querySelector("h1").textContent,
    types: all("#acceptance figcaption b").map(node => node.textContent),
    overall: all("#overall figcaption b").map(node => node.textContent),
    sentinelKeys: all("#sentinels .key").map(node => node.textContent),
    blankImages: all("img").filter(image => !image.naturalWidth || !inked(image)).length,
    narrowest: Math.min(...all("img").map(image => image.clientWidth)),
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    outside: all("script, a, [src]:not([src^='data:']), [href]:not([href^='data:'])").length,
  }));
};
</script>"""


@pytest.fixture(scope="module")
def report():
    info = run_info(engine_command=("vllm", "serve", "</pre><script>"))
    return render_html(verdict_on(NAMES, AWKWARD_NAMES), timeline_of(full_run(NAMES)), [info], {})


@pytest.fixture
def chromium():
    found = next(filter(None, map(shutil.which, ("chromium", "google-chrome", "chromium-browser"))), None)
    if not found:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("Chromium is not installed")
    return found


def test_chromium_shows_every_chart_and_keeps_names_as_text(chromium, report, tmp_path):
    (tmp_path / "report.html").write_text(report, "utf-8")
    (tmp_path / "inspector.html").write_text(INSPECTOR)
    command = [
        chromium,
        "--headless",
        "--no-sandbox",  # containers run as root
        "--disable-gpu",
        "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--allow-file-access-from-files",
        f"--user-data-dir={tmp_path / 'profile'}",
        "--dump-dom",
        (tmp_path / "inspector.html").as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    seen = json.loads(unquote(re.search(r"<body>(\S*)", dom.replace("</body>", " "))[1]))
    assert seen["title"] == "alh: regression"
    assert seen["heading"] == f"Something about {NAMES[0]}."
    assert sorted(seen["types"]) == sorted(map(printable, NAMES))
    assert seen["sentinelKeys"] == ["sentinels", "fresh twins", "baseline 3.00", "alert at 5m00s"]
    assert {"Prefix-cache hit rate", "Time to first token", "Acceptance by draft position"} < set(
        seen["overall"]
    )
    assert (seen["blankImages"], seen["overflow"], seen["outside"]) == (0, 0, 0)
    assert seen["narrowest"] >= 100


def test_the_report_holds_the_events_and_the_configuration(report):
    assert "cache reset" in report
    assert "seed: 7" in report
    assert "&lt;/pre&gt;&lt;script&gt;" in report
    assert len(report.encode()) < 1_000_000


@pytest.mark.parametrize(
    "records",
    [[], [RequestRecord(timestamp=START, error="refused")], traffic(1)],
    ids=["nothing", "one failure", "one request"],
)
def test_a_run_with_next_to_nothing_has_a_report(records):
    names = [record.prompt_type for record in records]
    page = render_html(verdict_on(names, outcome=Outcome.INCONCLUSIVE), timeline_of(records), [], {})
    assert "<title>alh: inconclusive</title>" in page
    assert ("Requests per second" in page) == bool(records)


def test_a_watch_of_metrics_is_headed_by_its_server_and_by_no_empty_counts():
    verdict = replace(verdict_on([]), requests=RequestCounts(sent=0, ok=0, failed=0))
    page = render_html(verdict, timeline_of([]), [run_info(model="", workload_name="", url="gpu-1:8000")], {})
    assert dict(re.findall("<dt>(.*?)</dt><dd>(.*?)</dd>", page)) == {"watched": "gpu-1:8000", "length": "0s"}
    assert "requests" not in render_markdown(verdict)
