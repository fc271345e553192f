"""`env.exclude_file` leaves tasks out."""

import pytest

from harness.adapter.exclusions import read_exclusions, update_exclusions
from harness.errors import UsageError
from harness.jobs.tasks import JobTasks
from tests.helpers.support import config, probe


def keys(**env):
    [taskset] = JobTasks(config(env=probe(taskset={"size": 6}, **env))).training()
    return [task.key for task in taskset.tasks]


def test_tasks_are_left_out_after_the_selection_so_that_no_split_moves(tmp_path):
    every = keys()
    (tmp_path / "file").write_text(f"\ufeff# mine\r\n\r\n {every[0]} \r\n{every[3]}  # why\r\n")
    assert keys(exclude_file=tmp_path / "file", select={"skip": 2, "limit": 3}) == [every[2], every[4]]


def test_an_update_keeps_other_lines_and_any_key_comes_back(tmp_path):
    (path := tmp_path / "file").write_text("# mine\nkept # by hand\nmended  # was broken\n")
    update_exclusions(path, {"mended": None, 'a "b" #c\n': "two\nlines", "d/e": "# x"})
    assert read_exclusions(path) == {"kept", 'a "b" #c\n', "d/e"}
    assert path.read_text().startswith("# mine\nkept # by hand\n")


@pytest.mark.parametrize(("content", "why"), [(None, "does not exist"), (b"\xff\xfe", "UTF-8"), (b"0" * 64, "changed")])
def test_a_file_that_is_missing_unreadable_or_stale_is_refused(tmp_path, content, why):
    if content:
        (tmp_path / "file").write_bytes(content)
    tasks = JobTasks(config(env=probe(taskset={"size": 6}, exclude_file=tmp_path / "file")))
    with pytest.raises(UsageError, match=why):
        tasks.training()
        tasks.check_exclusions()
