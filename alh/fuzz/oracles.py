"""What a sound server owes each request. Standard library only: this file is the first part of `repro.py`."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]

TEXT, STEPS, HITS, USAGE, FORM = "text", "steps", "hits", "usage", "form"
BLOCKS, ERRORS, LIVENESS = "blocks", "errors", "liveness"
SHED = (429, 503)  # a full queue is no fault
HIT_BLOCKS = 5  # a shorter prefix may lose most of its hit to rounding and to EAGLE


@dataclass(frozen=True)
class Violation:
    oracle: str
    expected: str
    got: str
    index: int | None = None  # of the request in its schedule; None where it is no one request's


@dataclass
class Reply:
    """A request of the schedule, and all that came back. Times are monotonic seconds."""

    index: int
    request: Json  # path, body, wait, hang_up, expect, cache
    salt: str | None
    sent_at: float
    ended_at: float = math.inf
    status: int | None = None
    error: str | None = None
    events: list[str] = field(default_factory=list)  # the data of each, or the whole body
    is_abandoned: bool = False
    may_be_preempted: bool = False
    text_chunks: int = 0
    usage: Json = field(default_factory=dict)
    speculation: Json = field(default_factory=dict)
    judged: set[str] = field(default_factory=set)

    @property
    def is_answered(self) -> bool:
        return self.status == 200 and not (self.error or self.is_abandoned)

    @property
    def cached_tokens(self) -> int:
        return int((self.usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)


@dataclass
class _Choice:
    text: str = ""
    finish_reason: str | None = None
    logprobs: list[tuple[str, float]] = field(default_factory=list)


class _FormError(Exception):
    """Its arguments are what was expected, and what came."""


def judge(reply: Reply) -> Violation | None:
    """By all the oracles that need only this reply. The first that fails speaks."""
    if reply.status in SHED or "expect" not in reply.request:
        return None
    if reply.error:
        return Violation(ERRORS, "an answer", reply.error, reply.index)
    if reply.is_abandoned:
        return None
    reply.judged |= {ERRORS, LIVENESS, FORM}
    try:
        choices = _read(reply)
        for oracle, expected, got in _mismatches(reply, choices):
            return Violation(oracle, str(expected), str(got), reply.index)
    except _FormError as error:
        return Violation(FORM, error.args[0], str(error.args[1]), reply.index)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        return Violation(FORM, "JSON in the form of OpenAI's API", repr(error), reply.index)
    return None


def _read(reply: Reply) -> list[_Choice]:
    body, events = reply.request["body"], reply.events
    if body["stream"]:
        if events.count("[DONE]") != 1 or events[-1] != "[DONE]":
            raise _FormError("one [DONE], at the end", events[-1:])
        events = events[:-1]
    chunks = [json.loads(event) for event in events]
    if len(ids := {chunk.get("id") for chunk in chunks} - {None, ""}) > 1:
        raise _FormError("one id in all chunks", sorted(ids))
    choices = {index: _Choice() for index in range(body.get("n", 1))}
    for chunk in chunks:
        reply.usage = chunk.get("usage") or reply.usage
        reply.speculation = (chunk.get("metrics") or {}).get("speculative_decoding") or reply.speculation
        for part in chunk.get("choices") or ():
            if (index := part.get("index", 0)) not in choices:
                raise _FormError(f"choices 0 to {len(choices) - 1}", f"choice {index}")
            reply.text_chunks += _add(choices[index], part)
    if unfinished := [index for index, choice in choices.items() if not choice.finish_reason]:
        raise _FormError("a finish_reason for each choice", f"none for choice {unfinished[0]}")
    return list(choices.values())


def _add(choice: _Choice, part: Json) -> bool:
    """Says whether it brought text."""
    message = part.get("delta") or part.get("message") or {}
    text = part.get("text") or message.get("content") or ""
    text += "".join(
        (call.get("function") or {}).get("arguments") or "" for call in message.get("tool_calls") or ()
    )
    if choice.finish_reason and (text or part.get("finish_reason")):
        raise _FormError("nothing after a choice's finish_reason", json.dumps(part))
    choice.text += text
    choice.finish_reason = choice.finish_reason or part.get("finish_reason")
    logprobs = part.get("logprobs") or {}
    choice.logprobs += zip(logprobs.get("tokens") or (), logprobs.get("token_logprobs") or (), strict=True)
    choice.logprobs += ((entry["token"], entry["logprob"]) for entry in logprobs.get("content") or ())
    return bool(text)


def _mismatches(reply: Reply, choices: Sequence[_Choice]) -> Iterator[tuple[str, object, object]]:
    expect = reply.request["expect"]
    for choice in choices:
        yield from _text(reply, choice)
        if (reason := expect.get("finish_reason")) and choice.finish_reason != reason:
            yield FORM, f"finish_reason {reason}", choice.finish_reason
        if wrong := [pair for pair in choice.logprobs if not -math.inf < pair[1] <= 1e-3]:
            yield FORM, "logprobs that are finite and not above 0", wrong[0]
        if expect.get("logprobs") and (tokens := "".join(pair[0] for pair in choice.logprobs)) != choice.text:
            yield FORM, f"logprobs for the tokens of {choice.text!r}", repr(tokens)
    if "output_tokens" in expect:
        reply.judged.add(USAGE)
        yield from _usage(reply.usage, expect, reply.cached_tokens)
    if "steps" in expect:
        yield from _steps(reply, expect)


def _steps(reply: Reply, expect: Json) -> Iterator[tuple[str, object, object]]:
    counts, allowed = reply.speculation, expect["steps"]
    if steps := counts.get("num_spec_steps"):
        if counts.get("num_draft_tokens") != steps * expect["draft_tokens"]:
            return  # a draft that the engine cut short makes for more steps
        # With one token left to compute, vLLM may pad a prefill with drafts, and count it as a step.
        tokens, is_hit_known = expect["prompt_tokens"], reply.usage.get("prompt_tokens_details")
        may_be_padded = tokens - reply.cached_tokens == 1 if is_hit_known else tokens % 16 == 1
        allowed += may_be_padded or reply.may_be_preempted
        got = f"{steps}, with acceptance_histogram {counts.get('acceptance_histogram')}"
    elif expect.get("by_chunks") and not reply.may_be_preempted:
        # Each step gives one chunk. Chunks that merge can hide a step, but never add one.
        steps = reply.text_chunks - 1
        got = f"{steps} chunks of text after the first"
    else:
        return
    reply.judged.add(STEPS)
    if steps > allowed:
        yield STEPS, f"at most {allowed} verify steps", got


def _text(reply: Reply, choice: _Choice) -> Iterator[tuple[str, object, object]]:
    expect = reply.request["expect"]
    if "text" in expect:
        reply.judged.add(TEXT)
        if choice.text != expect["text"]:
            yield TEXT, repr(expect["text"]), repr(choice.text)
    elif "start_of" in expect:
        reply.judged.add(TEXT)
        if not (choice.text and expect["start_of"].startswith(choice.text)):
            yield TEXT, f"the start of {expect['start_of']!r}", repr(choice.text)
    elif "json" in expect and choice.finish_reason != "length":
        try:
            is_allowed = json.loads(choice.text) in expect["json"]
        except ValueError:
            is_allowed = False
        if not is_allowed:
            yield FORM, f"one of {json.dumps(expect['json'])}, as the schema allows", repr(choice.text)


def _usage(usage: Json, expect: Json, cached_tokens: int) -> Iterator[tuple[str, object, object]]:
    prompt, output = usage.get("prompt_tokens"), usage.get("completion_tokens")
    least, most = expect["output_tokens"]
    if prompt is None or output is None:
        yield USAGE, "counts of tokens", json.dumps(usage)
    elif prompt != expect.get("prompt_tokens", prompt):
        yield USAGE, f"prompt_tokens {expect['prompt_tokens']}", json.dumps(usage)
    elif not least <= output <= most:
        yield USAGE, f"completion_tokens {least}" + f" to {most}" * (most > least), json.dumps(usage)
    elif usage.get("total_tokens", prompt + output) != prompt + output:
        yield USAGE, f"total_tokens {prompt + output}", json.dumps(usage)
    elif not 0 <= cached_tokens <= prompt:
        yield USAGE, f"cached_tokens of at most {prompt}", json.dumps(usage)


def judge_hit(reply: Reply, others: Sequence[Reply], cache: Json, is_salt_new: bool) -> Violation | None:
    """`others` are the latest requests, oldest first. `cache` describes the server's."""
    own, block = reply.request.get("cache"), cache["block_tokens"]
    if not (own and reply.is_answered and (tokens := reply.usage.get("prompt_tokens"))):
        return None
    if is_salt_new:
        reply.judged.add(HITS)
        got = f"{reply.cached_tokens} cached tokens"
        return (
            Violation(HITS, "no hit under a new cache_salt", got, reply.index)
            if reply.cached_tokens
            else None
        )
    # The older half may have overlapped requests that are no longer among them.
    for earlier in reversed(others[len(others) // 2 :] if len(others) > cache["kept"] // 2 else others):
        theirs = earlier.request.get("cache")
        if not (
            theirs and earlier.is_answered and earlier.ended_at < reply.sent_at and earlier.salt == reply.salt
        ):
            continue
        # A hybrid model keeps only some states, and a prompt of whole blocks first hits on its third send.
        if theirs["prompt"] == own["prompt"] and (cache["keeps_prefixes"] or tokens % block):
            shared = tokens - 1
        else:
            shared = (
                own["prefix_tokens"] if cache["keeps_prefixes"] and theirs["prefix"] == own["prefix"] else 0
            )
        if shared < HIT_BLOCKS * block:
            continue
        since = (
            other for other in others if other.ended_at > earlier.sent_at and other.sent_at < reply.ended_at
        )
        if sum(other.request.get("room_tokens", math.inf) for other in since) > cache["tokens"] / 4:
            return None  # it may have been evicted, or the cache was reset
        reply.judged.add(HITS)
        if reply.cached_tokens >= (owed := (shared // block - 1) * block // 2):
            return None
        expected = f"at least {owed} cached tokens, since an answered request shared {shared}"
        return Violation(HITS, expected, str(reply.cached_tokens), reply.index)
    return None
