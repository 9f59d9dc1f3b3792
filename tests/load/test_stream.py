"""The event splitter and the completion reader, on responses captured from real vLLM."""

from pathlib import Path
from random import Random

import pytest

from alh.load.completion import Completion, Counts, error_message
from alh.load.counts import ChunkEstimator
from alh.load.sse import MAX_EVENT_BYTES, EventSplitter, StreamError
from tests.fake_server import event

CAPTURES = Path(__file__).parent / "captures"


def read(*pieces):
    completion = Completion()
    for piece in pieces:
        completion.feed(piece)
    completion.close()
    return completion


def captured(name):
    return read((CAPTURES / f"{name}.sse").read_bytes())


@pytest.mark.parametrize(
    ("name", "counts"),
    [("0.32.0-completions", Counts(7, 3, (6, 0, 0, 1))), ("0.32.0-chat", Counts(9, 2, (7, 2, 0, 0)))],
)
def test_takes_the_servers_own_counts(name, counts):
    completion = captured(name)
    assert completion.speculation == counts
    assert (completion.output_tokens, completion.cached_tokens) == (11, 0)


def test_estimates_steps_from_chunks_without_the_prefills():
    completion = captured("0.22.1-warm")
    assert ChunkEstimator(5).estimate(completion) == Counts(13, 26, (5, 2, 2, 0, 0, 4), estimated=True)
    assert (completion.prompt_tokens, completion.cached_tokens) == (313, 256)
    assert captured("0.22.1-cold").cached_tokens is None


def test_a_chunk_longer_than_a_step_gives_no_estimate():
    assert ChunkEstimator(3).estimate(captured("0.32.0-merged-chunks")) == Counts()


def test_an_error_inside_a_200_stream_is_a_failure():
    with pytest.raises(StreamError, match="EngineCore encountered an issue"):
        captured("0.32.0-engine-dies")


@pytest.mark.parametrize(
    "stream",
    [
        b"",
        b"<html>Bad gateway</html>",
        event(choices=[{"text": "cut off"}]),
        event(choices=[{"text": "", "finish_reason": "abort"}]),
        b"data: {not json\n\n",
        event(usage={"completion_tokens": -1}),
    ],
)
def test_anything_but_a_finished_completion_is_a_failure(stream):
    with pytest.raises(StreamError):
        read(stream)


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("seed", range(20))
def test_splits_and_junk_change_nothing(line_end, seed):
    lines = [
        ": keep-alive", "",
        "event: message", 'data:{"choices":[{"delta":{"reasoning":"héllo ","reasoning_content":"héllo "}}]}', "",
        "id: 7", 'data: {"choices":', 'data: [{"delta":{"content":"世界"},"finish_reason":"stop"}]}', "",
        "data: [DONE]",
    ]  # fmt: skip
    stream = line_end.join(lines).encode()
    cuts = sorted(Random(seed).sample(range(len(stream)), 10 * seed))
    pieces = [stream[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert read(*pieces).text == "héllo 世界"


def test_an_endless_event_is_refused():
    with pytest.raises(StreamError, match="limit of 16 MiB"):
        EventSplitter().feed(b"data: " + b"x" * MAX_EVENT_BYTES)


@pytest.mark.parametrize(
    "body",
    [b'{"error": {"message": "no"}}', b'{"error": "no"}', b'{"message": "no"}', b'{"detail": "no"}', b"no"],
)
def test_finds_the_message_in_any_error_body(body):
    assert error_message(body) == "no"
