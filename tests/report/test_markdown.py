from markdown_it import MarkdownIt

from alh.report.markdown import render_markdown
from alh.report.wording import printable
from tests.report.sample_verdicts import verdict_on
from tests.store.sample_runs import AWKWARD_NAMES


def test_names_stay_text_in_their_own_cells():
    markdown = render_markdown(verdict_on(AWKWARD_NAMES, AWKWARD_NAMES))
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(markdown)
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text"}
    assert {printable(name).strip() for name in AWKWARD_NAMES} < {child.content for child in inline}
    assert inline[0].content == "alh: regression"


def test_the_largest_verdict_fits_a_step_summary():
    names = [f"{i}{'🙂' * 990}" for i in range(1000)]
    markdown = render_markdown(verdict_on(names, names))
    assert len(markdown.encode()) < 2**20
    assert "and 940 more." in markdown
