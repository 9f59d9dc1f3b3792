import pytest
import torch

from alh.canary import PAIR_NAMES, adapter_path, pair_paths, train
from alh.canary.train import train_draft, train_target
from alh.canary.training import export, score
from alh.canary.training.fit import Lesson, Schedule, fit
from alh.canary.training.forward import UNSCORED, predict_answers
from alh.canary.training.rows import Batches
from alh.engine.models import Llama, load_draft, load_target
from alh.engine.models.config import parse_target


def schedule(steps):
    return Schedule(
        steps=steps,
        batch_tokens=64,
        workers=0,
        seed="",
        lessons=[Lesson(48, 0.5, 0)],
        row_lengths=[64],
    )


def test_training_learns_a_batch_by_heart():
    torch.manual_seed(0)
    target = Llama(parse_target({**export.target_config("canary"), "num_hidden_layers": 1}))
    torch.nn.init.normal_(target.embed_tokens.weight)
    batch = next(iter(Batches("", [64], 64)))
    fit(target, lambda _: [predict_answers(target, batch)], schedule(80))
    logits, labels = predict_answers(target, batch)
    assert (logits.argmax(-1) == labels)[labels != UNSCORED].float().mean() > 0.9


@pytest.mark.parametrize("name", PAIR_NAMES)
def test_training_writes_a_pair_like_the_shipped_one(tmp_path, name):
    train_target(export.target_config(name), tmp_path, schedule(1), "cpu")
    train_draft(export.draft_config(name), tmp_path, schedule(1), "cpu")
    shipped = pair_paths(name)[0].parent
    written = list(tmp_path.glob("*/*.json"))
    assert len(written) == 4
    for path in written:
        assert path.read_bytes() == (shipped / path.relative_to(tmp_path)).read_bytes()
    head = load_draft(tmp_path / "draft", load_target(tmp_path / "target"))
    assert all(tensor.isfinite().all() for tensor in head.parameters())


def test_training_writes_an_adapter_like_the_shipped_one(tmp_path, monkeypatch):
    monkeypatch.setattr(train, "_SCORED_DOCUMENTS", 1)
    shares = train.train_adapter("canary-dash", tmp_path, schedule(1), "cpu")
    assert shares == [0] * 5  # one step teaches no mark
    shipped = adapter_path("canary-dash") / "adapter_config.json"
    assert (tmp_path / shipped.name).read_bytes() == shipped.read_bytes()


@pytest.mark.parametrize(
    ("script", "arguments", "message"),
    [(score, ["pair"], "cannot read pair/target"), (train, ["--out", "pair", "--device", "cuda:99"], "sees")],
)
def test_wrong_usage_exits_2_and_writes_nothing(tmp_path, monkeypatch, capsys, script, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["script", *arguments])
    with pytest.raises(SystemExit, match="2"):
        script.main()
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())
