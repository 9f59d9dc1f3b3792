"""The servers of a live comparison, by name. The first is the reference."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from alh.errors import UsageError
from alh.experiments.ablate.arms import read_arms
from alh.launch.target import EMBEDDED, VLLM, Target
from alh.launch.vllm import with_draft_tokens
from alh.server.endpoint import Endpoint

Arms = Mapping[str, Target]

_MOST_DRAFT_TOKENS = 32


def arms_of(target: Target, arms_file: Path | None, draft_tokens: Sequence[int]) -> Arms:
    if bool(target.urls) + bool(arms_file) + bool(draft_tokens) > 1:
        raise UsageError("give only one of --url, --arms and --draft-tokens")
    if arms_file:
        arms = _from_file(target, arms_file)
    else:
        arms = _speculating(target, draft_tokens) if draft_tokens else _at_urls(target)
    names = [name for name, _ in arms]
    if len(arms) < 2:
        raise UsageError("a comparison needs two arms: give --url twice, or list two in --arms")
    # The same one twice is a fair question: it shows how much two arms differ by chance.
    return {
        f"{name} ({place + 1})" if names.count(name) > 1 else name: target
        for place, (name, target) in enumerate(arms)
    }


def _from_file(target: Target, path: Path) -> list[tuple[str, Target]]:
    arms = []
    for arm in read_arms(path):
        try:
            arms.append((arm.name, arm.applied_to(target)))
        except UsageError as error:
            raise UsageError(f"arm `{arm.name}`: {error}") from None
    return arms


def _at_urls(target: Target) -> list[tuple[str, Target]]:
    if target.metrics_urls and len(target.metrics_urls) != len(target.urls):
        raise UsageError("give a --metrics-url for each --url, in the same order, or none")
    return [
        (
            Endpoint.parse(url).name,
            replace(target, urls=(url,), metrics_urls=target.metrics_urls[place : place + 1]),
        )
        for place, url in enumerate(target.urls)
    ]


def _speculating(target: Target, draft_tokens: Sequence[int]) -> list[tuple[str, Target]]:
    if target.launches not in (EMBEDDED, VLLM):
        raise UsageError(
            "--draft-tokens sets vLLM's flags; for an engine file, list your own arms with --arms"
        )
    if not any(draft_tokens) or not all(0 <= count <= _MOST_DRAFT_TOKENS for count in draft_tokens):
        raise UsageError(
            f"--draft-tokens takes numbers from 1 to {_MOST_DRAFT_TOKENS}, to compare with speculation off"
        )

    def drafting(count: int) -> Target:
        if target.launches == VLLM:
            return with_draft_tokens(target, count)
        return replace(target, engine_args=(*target.engine_args, "--draft-tokens", str(count)))

    return [
        (f"drafting {count}" if count else "speculation off", drafting(count))
        for count in sorted({0, *draft_tokens})
    ]
