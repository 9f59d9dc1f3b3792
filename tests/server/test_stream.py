"""The event splitter and the completion reader, on responses captured from real vLLM."""

import json
import re
from pathlib import Path
from random import Random

import pytest
from msgspec.structs import replace

from alh.load.counts import ChunkEstimator
from alh.server.completion import Completion, error_message
from alh.server.dialects.dialect import Counts
from alh.server.sse import MAX_EVENT_BYTES, StreamError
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
    assert replace(completion.speculation, accepted_by_step=None, drafted=None) == counts
    assert sum(completion.speculation.accepted_by_step) == counts.accepted
    assert (completion.output_tokens, completion.cached_tokens) == (11, 0)


def test_estimates_steps_from_chunks_without_the_prefills():
    completion = captured("0.22.1-warm")
    assert ChunkEstimator(5).estimate(completion) == Counts(13, 26, (5, 2, 2, 0, 0, 4), estimated=True)
    assert (completion.prompt_tokens, completion.cached_tokens) == (313, 256)
    assert captured("0.22.1-cold").cached_tokens is None


def test_a_total_that_comes_with_an_empty_choice_is_no_chunk_of_tokens():
    """As LiteLLM ends a stream."""
    completion = read(
        *(event(choices=[{"text": text}]) for text in (" a", " b c d", " e f")),
        event(choices=[{"finish_reason": "length"}]),
        event(choices=[{"index": 0}], usage={"completion_tokens": 6}),
    )
    assert (completion.chunk_tokens, completion.chunks, completion.output_tokens) == ([], 3, 6)
    assert ChunkEstimator(5, by_text=True).estimate(completion) == Counts(2, 3, estimated=True)


def test_a_chunk_longer_than_a_step_gives_no_estimate():
    assert ChunkEstimator(3).estimate(captured("0.32.0-merged-chunks")) == Counts()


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


JUNK = [
    b"\n",
    b"\r",
    b"\n\n",
    b":",
    b"data:",
    b"data: [DONE]\n\n",
    b"{",
    b'"',
    b"\xff",
    b"\0",
    b"[" * 5000,
    b"1e999",
]
HARMLESS = [": ping", "id: 7", "retry: 10", "event: message", "unknown", "data:"]
WHOLE = ["0.32.0-chat", "0.32.0-completions", "0.22.1-warm", "llama.cpp-completions"]


def cut_up(stream, rng):
    cuts = sorted(rng.choices(range(len(stream) + 1), k=rng.choice([1, 10, 300])))
    return [stream[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


def outcome(*pieces):
    """None for a failure. Any exception but the stream's own fails the test."""
    try:
        c = read(*pieces)
    except StreamError:
        return None
    return c.text, c.prompt_tokens, c.cached_tokens, c.output_tokens, c.speculation, c.chunk_tokens


@pytest.mark.parametrize("name", WHOLE)
def test_splits_line_ends_and_harmless_lines_change_nothing(name):
    clean = (CAPTURES / f"{name}.sse").read_text()
    expected = outcome(clean.encode())
    assert expected[0]
    for rng in map(Random, range(100)):
        lines = [rng.choice(["", "\ufeff"]) + clean.split("\n")[0]]
        for line in clean.split("\n")[1:]:
            lines += [
                *rng.choices(HARMLESS, k=rng.randrange(3)),
                line.replace("data: ", "data:", rng.randrange(2)),
            ]
        stream = rng.choice(["\n", "\r\n", "\r"]).join(lines).encode()
        assert outcome(*cut_up(stream, rng)) == expected


@pytest.mark.parametrize("name", WHOLE)
def test_junk_anywhere_is_a_failure_or_what_a_plain_reader_finds(name):
    clean, failures = (CAPTURES / f"{name}.sse").read_bytes(), 0
    for rng in map(Random, range(300)):
        start = rng.randrange(len(clean))
        junk = rng.choice([*JUNK, rng.randbytes(rng.randrange(9))])
        stream = clean[:start] + junk + clean[start + rng.choice([0, 1, 50, len(clean)]) :]
        found = outcome(*cut_up(stream, rng))
        assert found == outcome(stream)
        failures += found is None
        if found:
            assert found[0] == plainly_read_text(stream)
    assert 0 < failures < 300


def plainly_read_text(stream):
    """A second reader, which shares no code with alh's, for a stream that is said to have succeeded."""
    choices = []
    for block in re.split(rb"\n\n", re.sub(rb"\r\n?", b"\n", stream)):
        data = b"\n".join(re.findall(rb"^data:(.*)", block, re.MULTILINE)).strip()
        if data not in (b"", b"[DONE]"):
            choices += (json.loads(data.decode(errors="replace")).get("choices") or [])[:1]
    assert any(choice.get("finish_reason") for choice in choices)
    return "".join(choice.get("text") or choice.get("delta", {}).get("content") or "" for choice in choices)


@pytest.mark.parametrize("name", WHOLE)
def test_a_stream_that_is_cut_before_its_finish_never_succeeds(name):
    clean = (CAPTURES / f"{name}.sse").read_bytes()
    finish = clean.index(b'"finish_reason":"length"')
    for end in Random(0).sample(range(finish), 100):
        assert outcome(clean[:end]) is outcome(clean[:end], b"\n\ndata: [DONE]\n\n") is None


@pytest.mark.parametrize("pieces", [[MAX_EVENT_BYTES], [MAX_EVENT_BYTES // 8] * 8])
def test_an_endless_event_is_refused(pieces):
    with pytest.raises(StreamError, match="limit of 16 MiB"):
        read(b"data: ", *(b"x" * size for size in pieces))


@pytest.mark.parametrize(
    "body",
    [b'{"error": {"message": "no"}}', b'{"error": "no"}', b'{"message": "no"}', b'{"detail": "no"}', b"no"],
)
def test_finds_the_message_in_any_error_body(body):
    assert error_message(body) == "no"
