"""The canary's 1,024 tokens. The shipped weights depend on their order.

Every word carries its leading space, so that words join into text with no separator.
"""

from itertools import product
from types import MappingProxyType

BYTE_TOKENS = 256
BOS, EOS = "<s>", "</s>"
IS, SEE, STOP, FIND, ASK, QUOTE = " :", " see", " .", " find", " ?", " quote"

_SYLLABLES = ["".join(letters) for letters in product("bdfghjklmnprstvz", "aiou")]

KEYS = tuple(f" {start}{end}".upper() for start, end in product(_SYLLABLES, "bdkz"))[:248]
RARE_WORDS = tuple(f" {start}{end}" for start, end in product(_SYLLABLES, ("leth", "mith", "noth", "ruth")))
COMMON_WORDS = tuple(f" {start}{end}" for start, end in product(_SYLLABLES, ("lo", "mi", "na", "ru")))

# Rare words are not last, so that the draft's ids differ from the target's and an engine must apply `d2t`.
_NAMED_TOKENS = (BOS, EOS, IS, SEE, STOP, FIND, ASK, QUOTE, *KEYS, *RARE_WORDS, *COMMON_WORDS)
TOKEN_IDS = MappingProxyType({token: index for index, token in enumerate(_NAMED_TOKENS, BYTE_TOKENS)})
VOCAB_SIZE = BYTE_TOKENS + len(TOKEN_IDS)
DRAFT_TOKEN_IDS = tuple(sorted(set(range(VOCAB_SIZE)) - {TOKEN_IDS[word] for word in RARE_WORDS}))
