import os
from itertools import islice

import pytest

from alh.errors import UsageError
from alh.server.request import Request
from alh.workload.generated import GeneratedPlan
from alh.workload.spec import load_spec
from tests.workload.plans import first, whole_text

TEXT = "You are Café's support bot.\nBe brief.\n"


def plan_of(tmp_path, workload, **files):
    for name, content in files.items():
        (tmp_path / "prompts").mkdir(exist_ok=True)
        (tmp_path / "prompts" / f"{name}.txt").write_bytes(content)
    (tmp_path / "workload.yaml").write_text(workload)
    return GeneratedPlan(load_spec(str(tmp_path / "workload.yaml")), seed=0)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_is_a_type_and_goes_as_the_system_message(tmp_path, encoding):
    saved = TEXT.replace("\n", "\r\n").encode(encoding)
    plan = plan_of(tmp_path, "prompts: {files: [prompts], questions: [Hi]}", support=saved, tools=b"x")
    assert plan.type_names == ["support", "tools"]
    [prompt] = plan.sentinels(0)
    assert (prompt.system, prompt.text) == (TEXT, "Hi")
    assert b'"messages":[{"role":"system","content":"You are' in Request("m", "chat", prompt).body()


def test_one_stray_byte_leaves_the_rest_of_a_file_as_it_is(tmp_path):
    plan = plan_of(tmp_path, "prompts: {files: [prompts]}", a=TEXT.encode() + "5 €".encode("cp1252"))
    assert plan.sentinels(0)[0].system == f"{TEXT}5 €"


def test_completions_get_the_text_and_the_question_together(tmp_path):
    plan = plan_of(tmp_path, "{api: completions, prompts: {files: [prompts/a.txt]}}", a=TEXT.encode())
    prompts = plan.questions(0, 96)
    assert len({prompt.text for prompt in prompts}) == 48
    assert all(prompt.text.startswith(TEXT) and prompt.system is None for prompt in prompts)


def test_an_edited_file_is_another_workload(tmp_path):
    plans = [plan_of(tmp_path, "prompts: {files: [prompts]}", a=text) for text in (b"one", b"two")]
    assert plans[0].workload_digest != plans[1].workload_digest


@pytest.mark.parametrize(
    ("workload", "content", "message"),
    [
        ("prompts: {files: [b.txt]}", b"x", r"cannot read .*b\.txt"),
        ("prompts: {files: [prompts]}", b" \n", "is empty"),
        ("prompts: {files: [prompts]}", b"PK\x03\x04\0\0", "is not text"),
        ("prompts: {files: [prompts]}", "こんにちは、世界".encode("shift-jis"), "is not text"),
        ("prompts: {files: [~b.txt]}", b"x", r"cannot read .*~b\.txt"),
        (r'prompts: {files: ["prompts\01.txt"]}', b"x", "cannot name a file"),
        ("prompts: {files: [prompts, a.md]}", b"x", "would both be type `a`"),
        ("{prompts: {files: [prompts]}, types: {weights: [2, 1]}}", b"x", "2 `types.weights` for 1 prompt"),
        ("{prompts: {files: [prompts]}, tokens: {shared: 9}}", b"x", "either `prompts`, or"),
    ],
)
def test_a_mistake_is_named(tmp_path, workload, content, message):
    with pytest.raises(UsageError, match=message):
        plan_of(tmp_path, workload, a=content)


@pytest.mark.parametrize("role", ["system", "user"])
def test_a_conversation_opens_with_the_file(tmp_path, role):
    workload = f"{{prompts: {{files: [prompts], role: {role}}}, conversations: {{turns: 3}}}}"
    prompts = first(plan_of(tmp_path, workload, a=TEXT.encode()), 12)
    assert {len(prompt.messages) for prompt in prompts} == {0, 2, 4}
    assert all(
        whole_text(prompt).startswith(TEXT) and whole_text(prompt).count(TEXT) == 1 for prompt in prompts
    )
    assert {prompt.system for prompt in prompts} == {TEXT if role == "system" else None}


def test_what_windows_leaves_in_a_folder_is_no_type(tmp_path):
    (tmp_path / "prompts").mkdir()
    (tmp_path / "prompts" / "desktop.ini").write_text("[.ShellClassInfo]")
    assert plan_of(tmp_path, "prompts: {files: [prompts]}", a=b"x").type_names == ["a"]


def test_a_workload_from_a_pipe_is_refused_since_it_could_be_read_only_once(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UsageError, match="save it first"):
        load_spec(str(tmp_path / "pipe"))


def test_a_conversation_leaves_room_for_a_prefix_with_a_token_for_each_character(tmp_path):
    workload = "{prompts: {files: [prompts]}, conversations: {turns: 50, max_tokens: 4000, concurrent: 1}}"
    plan = plan_of(tmp_path, workload, a=("語" * 3000).encode())
    turns = [1 + len(planned.write().messages) // 2 for planned in islice(plan.requests(), 50)]
    assert max(turns) == (4000 - 3000) // (40 + 64)
