from types import SimpleNamespace

import pytest

from alh.plugin.hooks import Fuse, Hook, MissingHookError


@pytest.mark.parametrize(
    "hook, complaint",
    [
        (("no_such_module.Class", "method"), "could not be imported"),
        (("json.JSONEncoder", "gone"), "has no method gone"),
        (("json.JSONEncoder", "encode", "renamed"), "has no parameter renamed"),
    ],
)
def test_a_missing_hook_is_named(hook, complaint):
    with pytest.raises(MissingHookError, match=complaint):
        Hook(*hook)


def test_a_failing_observer_is_reported_once_and_the_engine_goes_on():
    failures, engine = [], SimpleNamespace(step=lambda number: number + 1)
    Fuse("observer", failures.append).before(engine, "step", lambda number: 1 / number)
    assert [engine.step(number) for number in (1, 0, 0)] == [2, 1, 1]
    assert failures == ["ZeroDivisionError: division by zero"]
