"""One request's content."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Prompt:
    prompt_type: str
    prompt_id: int | None
    text: str
    max_tokens: int
    cacheable_share: float = 0.0  # of its tokens, that an earlier request has already sent
    answer: str | None = None  # where the prompt determines it
    answer_runs_on: bool = False  # it is longer than `max_tokens`, so the output is only its start
    system: str | None = None
    token_ids: tuple[int, ...] = ()  # sent in place of `text`
    temperature: float = 0.0
    api: str | None = None  # in place of the workload's

    def is_answered_by(self, output: str) -> bool | None:
        if self.answer is None:
            return None
        return (
            bool(output) and self.answer.startswith(output) if self.answer_runs_on else output == self.answer
        )
