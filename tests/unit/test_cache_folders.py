import contextlib
import os

import pytest

from autofit.run.sandbox import caches


@pytest.mark.parametrize("leaves_first", [0, 1])
def test_a_new_cache_stays_until_the_last_trial_has_left(tmp_path, leaves_first):
    paths = [str(tmp_path / ".cache/huggingface" / part) for part in ("hub", "datasets")]
    trials = [contextlib.ExitStack(), contextlib.ExitStack()]
    for trial in trials:
        trial.enter_context(caches.held(paths))
    trials.pop(leaves_first).close()
    assert all(map(os.path.isdir, paths))
    trials.pop().close()
    assert os.listdir(tmp_path) == []


def test_the_users_own_caches_and_what_a_trial_has_cached_stay(tmp_path):
    empty, full, new = (tmp_path / name for name in ("empty", "full", "new"))
    empty.mkdir()
    (full / "model").mkdir(parents=True)
    with caches.held([str(empty), str(full), str(new)]):
        assert os.listdir(full) == ["model"]
        (new / "kernel").touch()
    assert [os.listdir(folder) for folder in (empty, full, new)] == [[], ["model"], ["kernel"]]
