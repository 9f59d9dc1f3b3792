"""Words logprobs in the two forms of OpenAI's API."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from alh.engine.api.text import Vocabulary
from alh.engine.request import Logprobs

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


@dataclass(frozen=True)
class WordedToken:
    text: str
    logprob: float
    top: Sequence["WordedToken"] = ()

    @classmethod
    def of(cls, token: int, logprobs: Logprobs, vocabulary: Vocabulary) -> "WordedToken":
        def word(token: int, logprob: float, top: Sequence[WordedToken] = ()) -> WordedToken:
            text = vocabulary.decode([token], skip_special_tokens=False)
            return cls(text, max(_LEAST_LOGPROB, logprob), top)

        return word(token, logprobs.own, [word(*likely) for likely in logprobs.top])


def for_completion(tokens: Sequence[WordedToken], offset: int) -> dict[str, object]:
    """`offset` is the length of the text before them. Each token is among its own `top_logprobs`."""
    return {
        "tokens": [token.text for token in tokens],
        "token_logprobs": [token.logprob for token in tokens],
        "top_logprobs": [{each.text: each.logprob for each in (token, *token.top)} for token in tokens],
        "text_offset": list(accumulate((len(token.text) for token in tokens), initial=offset))[:-1],
    }


def for_chat(tokens: Sequence[WordedToken]) -> dict[str, object]:
    def entry(token: WordedToken) -> dict[str, object]:
        return {"token": token.text, "logprob": token.logprob, "bytes": list(token.text.encode())}

    return {"content": [entry(token) | {"top_logprobs": list(map(entry, token.top))} for token in tokens]}
