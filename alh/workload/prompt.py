"""One request's content."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

Message = Mapping[str, object]  # as the chat API takes it
_QUOTE_WORDS = 6  # too many to meet by chance


class Prompt(Struct, frozen=True):
    """In a chat: `system`, then `messages`, then `text` as the user's, unless it is empty and they are not.

    `system` and `prefix` are the same objects in every prompt of a type, so their encoding can be kept.
    """

    prompt_type: str
    prompt_id: int | None
    tail: str  # the text that follows `prefix`
    max_tokens: int
    cacheable_share: float = 0.0  # of its tokens, that an earlier request has already sent
    answer: str | None = None  # where the prompt determines it
    answer_runs_on: bool = False  # it is longer than `max_tokens`, so the output is only its start
    other_answers: Sequence[str] = ()  # of the requests that are sent with it
    system: str | None = None
    token_ids: tuple[int, ...] = ()  # sent in place of `text`
    temperature: float = 0.0
    api: str | None = None  # in place of the workload's
    prefix: str = ""
    messages: Sequence[Message] = ()  # earlier turns, or a user's own whole list
    body: Mapping[str, object] = {}  # laid over the request's; None removes a field
    expected_hit_share: float | None = None  # of its tokens, that even this server's cache must still hold
    history_shares: Sequence[
        float
    ] = ()  # of its tokens, sent by each earlier turn, latest first; then its prefix
    users_own: bool = False  # real text: a refusal is no fault of the server, and its message may quote it

    @property
    def text(self) -> str:
        return self.prefix + self.tail

    @property
    def texts(self) -> list[str]:
        """All that the model reads, for measuring."""
        turns = (str(message.get("content") or "") for message in self.messages)
        return [self.system or "", *turns, self.prefix, self.tail]

    def is_answered_by(self, output: str) -> bool | None:
        if self.answer is None:
            return None
        return (
            bool(output) and self.answer.startswith(output) if self.answer_runs_on else output == self.answer
        )

    def quotes_another(self, output: str) -> bool:
        """Whether it holds a run of words that is in another request's answer, and not in this prompt."""
        words, own = output.split(), self.text
        runs = (" ".join(words[at : at + _QUOTE_WORDS]) for at in range(len(words) - _QUOTE_WORDS + 1))
        return any(any(run in other for other in self.other_answers) and run not in own for run in runs)
