"""The interval of `harness compare`, in seeded simulations with a known difference. `pytest -s` prints the figures."""

import numpy as np
import pytest

from harness.rollout.passk import _students_t, paired_interval

TRIALS = 2000


def graded(difficulty, gain):
    """Tasks differ in how hard they are, and in how much B gains on them."""

    def chances(rng, shape):
        logits = rng.normal(-difficulty, 2, shape)
        return [1 / (1 + np.exp(-each)) for each in (logits, logits + gain + rng.normal(0, 0.5, shape))]

    return chances


def flipped(share, luck=0.0):
    """A task is always or never solved, but for luck. B has learnt `share` of all tasks."""

    def chances(rng, shape):
        a = np.where(rng.random(shape) < 0.5, 1 - luck, luck)
        return a, np.where(rng.random(shape) < 2 * share, 1.0, a)

    return chances


def simulate(chances, tasks, episodes):
    """Returns how often it and Student's plain one cover the truth, and its width over the unpaired."""
    rng = np.random.default_rng(0)
    a, b = chances(rng, 1_000_000)
    truth = (b - a).mean()
    a, b = (rng.binomial(episodes, each) / episodes for each in chances(rng, (TRIALS, tasks)))
    low, high = np.array([paired_interval(row) for row in (b - a).tolist()]).T
    plain = _students_t(tasks - 1) * (b - a).std(axis=1, ddof=1) / tasks**0.5
    unpaired = _students_t(2 * tasks - 2) * np.sqrt((a.var(axis=1, ddof=1) + b.var(axis=1, ddof=1)) / tasks)
    found = (
        np.mean((low <= truth) & (truth <= high)),
        np.mean(abs((b - a).mean(axis=1) - truth) <= plain),
        np.mean(high - low) / np.mean(2 * unpaired),
    )
    print(f"\n{tasks} x {episodes}: covers {found[0]:.1%}, plain {found[1]:.1%}, width {found[2]:.2f}")
    return found


@pytest.mark.parametrize(
    ("gain", "tasks", "episodes", "width"),
    [(0.5, 200, 8, 0.5), (0, 200, 8, 0.5), (0.5, 100, 4, 0.65), (0.5, 50, 8, 0.55), (0.5, 100, 1, 0.85)],
)
def test_it_covers_about_95_percent_and_is_narrower_than_an_unpaired_one(gain, tasks, episodes, width):
    covered, _, ratio = simulate(graded(0, gain), tasks, episodes)
    assert 0.935 <= covered <= 0.975 and ratio < width


def test_it_covers_a_large_gain_too():
    assert 0.935 <= simulate(graded(2, 4), 50, 8)[0] <= 0.975


@pytest.mark.parametrize(("tasks", "episodes"), [(5, 8), (10, 4), (20, 1), (20, 16)])
def test_with_few_tasks_it_errs_wide_and_is_still_narrower(tasks, episodes):
    covered, _, ratio = simulate(graded(0, 0.5), tasks, episodes)
    assert covered >= 0.95 and ratio < 0.9


@pytest.mark.parametrize(
    ("chances", "tasks", "episodes"),
    [(graded(6, 1), 50, 1), (flipped(0.03), 20, 8), (flipped(0.03), 100, 4), (flipped(0.03, luck=0.02), 50, 8)],
    ids=["rare passes", "mostly identical", "rare wins", "rare wins among luck"],
)
def test_it_holds_where_the_plain_interval_fails(chances, tasks, episodes):
    covered, plain, _ = simulate(chances, tasks, episodes)
    assert covered >= 0.935 and plain < 0.85


@pytest.mark.parametrize("tasks", [1, 5, 100, 10_000])
def test_identical_results_leave_room_for_a_task_that_was_not_drawn(tasks):
    low, high = paired_interval([0.0] * tasks)
    assert low == -high and min(1, 1.9 / tasks) <= high <= min(1, 3 / tasks)


def test_a_few_wins_are_noise_and_many_small_ones_are_not():
    assert [paired_interval([1.0] * wins + [0.0] * (100 - wins))[0] > 0 for wins in (5, 6)] == [False, True]
    assert paired_interval([1.0] * 4)[0] < 0 < paired_interval([0.05] * 20)[0]


def test_it_scales_with_the_rewards():
    differences = [0.5, 0, -0.25, 1, 0.5, 0.125]
    assert paired_interval([100 * each for each in differences], 100) == pytest.approx(
        [100 * each for each in paired_interval(differences)]
    )


def test_students_points_are_the_tables():
    assert list(map(_students_t, (2, 5, 10, 100))) == pytest.approx([4.303, 2.571, 2.228, 1.984], rel=0.01)
