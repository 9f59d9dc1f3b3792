import json
import shutil

import pytest

from alh.canary import pair_paths
from alh.engine.api.bodies import Message
from alh.engine.api.errors import ApiError
from alh.engine.api.text import TextStream, Vocabulary


def test_a_character_of_several_tokens_is_streamed_whole():
    vocabulary = Vocabulary(pair_paths()[0])
    stream = TextStream(vocabulary, vocabulary.encode("naïve €€", False), [], True)
    pieces = []
    for token in vocabulary.encode("a€é", False):
        stream.add(token)
        pieces.append(stream.take(last=False))
    assert pieces == ["a", "", "", "€", "", "é"]


@pytest.mark.parametrize("ending", ["", "\n", "\n\n", "\n\n\n"])
def test_output_after_a_prompt_that_ends_in_byte_tokens_is_not_garbled(tmp_path, ending):
    """As in Llama 2, where one broken character spoils its whole run of byte tokens."""
    vocab = {f"<0x{byte:02X}>": byte for byte in range(256)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {"type": "BPE", "byte_fallback": True, "vocab": vocab, "merges": []},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    stream = TextStream(Vocabulary(tmp_path), list(f"🐤🐤{ending}".encode()), [], True)
    for token in "\né".encode():
        stream.add(token)
    assert stream.take(last=True) == "\né"


@pytest.fixture
def folder(tmp_path):
    shutil.copy(pair_paths()[0] / "tokenizer.json", tmp_path)
    return tmp_path


def test_truncation_and_padding_saved_with_a_tokenizer_leave_prompts_alone(folder):
    path = folder / "tokenizer.json"
    saved = {
        "truncation": {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0},
        "padding": {
            "strategy": {"Fixed": 16},
            "direction": "Right",
            "pad_id": 0,
            "pad_type_id": 0,
            "pad_token": "x",
        },
    }
    path.write_text(json.dumps(json.loads(path.read_bytes()) | saved))
    assert Vocabulary(folder).encode("abcdefgh", True) == list(b"abcdefgh")


def test_a_template_file_gets_the_special_tokens_and_can_refuse(folder):
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": {"content": "<s>"}}))
    (folder / "chat_template.jinja").write_text(
        "{{ raise_exception('user first') if messages[0].role != 'user' }}{{ bos_token }}{{ messages[0].content }}"
    )
    vocabulary = Vocabulary(folder)
    assert vocabulary.render_chat([Message("user", "{{ hi }}")], True) == "<s>{{ hi }}"
    with pytest.raises(ApiError, match="user first"):
        vocabulary.render_chat([Message("assistant", "hi")], True)


def test_chat_without_a_template_says_so(folder):
    with pytest.raises(ApiError, match="no chat template"):
        Vocabulary(folder).render_chat([Message("user", "hi")], True)
