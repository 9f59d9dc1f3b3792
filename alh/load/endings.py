"""With `ignore_eos` an answer runs to `max_tokens`. One that does not, with nothing to explain it, has failed."""

from alh.server.completion import Completion
from alh.server.request import Request
from alh.workload.body_fields import may_end_answer

_MISCOUNT_TOKENS = 1  # servers differ on whether the last token counts
_RECOUNTED_SHARE = 0.75  # a gateway that reports `length` may have counted with another tokenizer
_CONTEXT_MARGIN_TOKENS = 32  # an engine keeps room for its drafts


class Endings:
    def __init__(self, context_tokens: int | None) -> None:
        self._context_tokens = context_tokens
        self._longest_tokens = 0  # of a prompt and its whole answer together

    def problem(self, request: Request, completion: Completion) -> str | None:
        wanted, tokens = request.prompt.max_tokens, completion.output_tokens
        if tokens is None:
            return None
        total = (completion.prompt_tokens or 0) + tokens
        if tokens >= wanted - _MISCOUNT_TOKENS or completion.has_stop_reason:
            self._longest_tokens = max(self._longest_tokens, total)
            return None
        fields = request.settings()
        if fields.get("ignore_eos") is not True or may_end_answer(fields):
            return None
        at_limit = completion.finish_reason == "length"
        if at_limit and tokens >= _RECOUNTED_SHARE * wanted:
            return None
        # Where the context is not stated, it is at least as long as any request that it held.
        context_tokens = self._context_tokens or (self._longest_tokens if at_limit else None)
        if context_tokens and total >= context_tokens - _CONTEXT_MARGIN_TOKENS:
            return None
        return f"the answer ended early, after {tokens:,} of {wanted:,} tokens, despite ignore_eos"
