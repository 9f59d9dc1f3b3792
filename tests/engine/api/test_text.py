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


@pytest.fixture
def folder(tmp_path):
    shutil.copy(pair_paths()[0] / "tokenizer.json", tmp_path)
    return tmp_path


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
