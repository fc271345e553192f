"""The arithmetic of a step: its rate, the weights of its tokens, and its share of updates."""

import math

import pytest
import torch

from harness import Branch, RolloutState, to_train_batch
from harness.algorithms.batch import Batch
from harness.algorithms.schedules import learning_rate
from harness.algorithms.updates import split_into_updates, token_weights
from harness.config.schema import TrainerConfig
from harness.errors import RunError, UsageError
from harness.rollout.hooks import Hooks
from tests.helpers.support import config, open_learner, probe, sample


def rates(steps, **trainer):
    trainer = config(trainer={"lr": 1e-3} | trainer).trainer
    return [learning_rate(trainer, step, steps) for step in range(1, steps + 1)]


def test_schedules():
    assert rates(6, warmup_steps=2, lr_schedule="linear") == pytest.approx([5e-4, 1e-3, 7.5e-4, 5e-4, 2.5e-4, 0])
    assert rates(4, warmup_steps=2) == [5e-4, 1e-3, 1e-3, 1e-3]
    assert rates(2, warmup_steps=2, lr_schedule="cosine") == [5e-4, 1e-3]


def test_the_cosine_is_torchs():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1e-3)
    theirs = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=7, eta_min=1e-4)
    for rate in rates(9, warmup_steps=2, lr_schedule="cosine", min_lr=1e-4)[1:]:
        assert rate == pytest.approx(theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()


def advantage_as_loss(args, tokens):
    return tokens.advantages + 0 * tokens.logprobs


def with_losses(*branches):
    """One sample, whose trained tokens have these losses under `advantage_as_loss`."""
    return RolloutState(
        branches=[
            Branch([i] * (len(losses) + 1), [0] + [1] * len(losses), [0] * (len(losses) + 1), None, [0, *losses])
            for i, losses in enumerate(branches)
        ],
        group_index=0,
    )


async def step(learner, samples, number=1):
    return await learner.step(Batch(step=number, samples=samples, rows=to_train_batch(learner._args, samples).rows))


@pytest.mark.parametrize("long_one", [[[0, 0, 0]], [[0], [0], [0]]], ids=["one branch", "three branches"])
@pytest.mark.parametrize(("aggregation", "loss"), [("token", 1.0), ("sequence", 2.0), ("constant", 0.2)])
async def test_aggregations(tiny_model, hook, long_one, aggregation, loss):
    settings = {"trainer": {"loss_aggregation": aggregation}, "sampling": {"max_tokens": 10}}
    async with open_learner(tiny_model, custom_loss_function_path=hook(advantage_as_loss), **settings) as learner:
        report = await step(learner, [with_losses([4]), with_losses(*long_one)])
    assert report.metrics["train/loss"] == pytest.approx(loss)


@pytest.mark.parametrize(("limits", "divisor"), [([5], 5), ([5, None], 10), ([5, 40], 40)])
def test_the_constant_is_the_largest_limit_of_any_environment(limits, divisor):
    seats = [{"agent": {"sampling": {"max_tokens": limit}}} if limit else {} for limit in limits]
    envs = [probe(name=f"env{number}", **seat) for number, seat in enumerate(seats)]
    args = config(env=envs, trainer={"loss_aggregation": "constant"}, sampling={"max_tokens": 10})
    assert token_weights(args, to_train_batch(args, [with_losses([4])]).rows) == {0: 1 / divisor}


def groups(count):
    return [sample(0, seed=i, group_index=i // 2, advantage=(-1) ** i) for i in range(2 * count)]


def test_updates_share_whole_groups_evenly():
    rows = to_train_batch(config(), groups(5)).rows
    assert [[row.group for row in share] for share in split_into_updates(rows, 2)] == [[0, 0, 1, 1, 2, 2], [3, 3, 4, 4]]
    assert len(split_into_updates(rows, 8)) == 5


def score_exactly(model, samples):
    for branch in (each.branches[0] for each in samples):
        tokens = torch.tensor(branch.tokens)
        with torch.no_grad():
            logprobs = model(tokens[None]).logits[0, :-1].log_softmax(-1)
        for place in range(4, len(tokens)):
            branch.logprobs[place] = logprobs[place - 1, tokens[place]]
            branch.versions[place] = 0
    return samples


async def test_two_updates_make_one_version_and_the_gap_is_from_before_the_first(tiny_model):
    async with open_learner(tiny_model, trainer={"updates_per_batch": 2, "lr": 0.05}) as learner:
        trainer = learner.rank.trainer
        report = await step(learner, score_exactly(trainer.model, groups(4)))
    assert {int(count) for count in trainer.optimizer.steps.values()} == {2}
    assert (learner.version, report.metrics["train/updates"], report.metrics["train/tokens"]) == (1, 2, 24)
    assert report.metrics["train/logprob_gap"] < 1e-5
    assert report.metrics["train/clipped_fraction"] > 0  # The second update saw other weights.


def shifted(model, shifts, version=0):
    """Returns two groups, whose engine was off by so much in each."""
    samples = score_exactly(model, groups(2))
    for each in samples:
        for place in range(4, 7):
            each.branches[0].logprobs[place] -= shifts[each.group_index]
            each.branches[0].versions[place] = version
    return samples


@pytest.mark.parametrize("updates", [1, 2])
@pytest.mark.parametrize("shifts", [(5, 5), (0, 10), (10, 0)])
async def test_a_gap_of_5_leaves_no_trace_in_weights_or_optimizer(tiny_model, updates, shifts):
    found = []
    for is_wrong_first in (True, False):
        settings = {"updates_per_batch": updates, "lr": 0.01, "max_logprob_gap": TrainerConfig().max_logprob_gap}
        async with open_learner(tiny_model, trainer=settings) as learner:
            trainer = learner.rank.trainer
            if is_wrong_first:
                report = await step(learner, shifted(trainer.model, shifts))
                assert (report.updated, learner.version, report.metrics["train/skipped"]) == (False, 0, 1)
                assert report.metrics["train/logprob_gap"] == pytest.approx(5) and "max_logprob_gap" in report.refusal
            assert (await step(learner, shifted(trainer.model, (0.45, 0.45)))).updated
        found.append((trainer.trainable, trainer.optimizer.moments, trainer.optimizer.steps))
    torch.testing.assert_close(*found, atol=0, rtol=0)


@pytest.mark.parametrize(("shift", "probed", "updated"), [(1.4, 0, True), (1.6, 0, False), (0, 0.6, False)])
async def test_a_stale_batch_is_held_to_its_age_and_to_the_probe(tiny_model, shift, probed, updated):
    async with open_learner(tiny_model, version=2, trainer={"max_logprob_gap": 0.5}) as learner:
        model = learner.rank.trainer.model

        async def probe_rows():
            return to_train_batch(config(), shifted(model, (probed, probed), version=2)).rows

        rows = to_train_batch(config(), shifted(model, (shift, shift))).rows
        assert (await learner.step(Batch(step=3, samples=[], rows=rows, probe_rows=probe_rows))).updated == updated


async def test_an_update_that_is_not_finite_is_left_out_alone(tiny_model, caplog):
    samples = groups(2)
    samples[0].advantage = -3e38
    async with open_learner(tiny_model, trainer={"updates_per_batch": 2}) as learner:
        report = await step(learner, samples)
        assert all(parameter.isfinite().all() for parameter in learner.rank.trainer.model.parameters())
    assert (learner.version, report.metrics["train/updates"]) == (1, 1)
    assert "left out 1 updates" in caplog.text


async def test_a_failure_between_two_updates_leaves_nothing_to_save(tiny_model, hook, tmp_path):
    def fails_on_the_second(args, tokens):
        assert tokens.advantages.abs().max() < 2
        return -tokens.advantages * tokens.logprobs

    samples = groups(2)
    samples[-1].advantage = 2
    settings = {"trainer": {"updates_per_batch": 2}, "custom_loss_function_path": hook(fails_on_the_second)}
    async with open_learner(tiny_model, **settings) as learner:
        with pytest.raises(RunError):
            await step(learner, samples)
        with pytest.raises(RunError, match="not whole"):
            await learner.save(tmp_path)


async def later(args, tokens):
    return tokens.logprobs


@pytest.mark.parametrize(("loss", "message"), [(lambda tokens: 0, r"must take \(args, tokens\)"), (later, "async")])
def test_a_loss_that_cannot_be_called_is_refused(hook, loss, message):
    with pytest.raises(UsageError, match=message):
        Hooks(config(custom_loss_function_path=hook(loss)))


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda args, tokens: tokens.logprobs.mean(), r"a loss for each of 6 tokens, not a Tensor of the shape \[\]"),
        (lambda args, tokens: tokens.advantages, "no gradient"),
        (lambda args, tokens: tokens.ratio, "raised AttributeError.*test_updates.py"),
        (lambda args, tokens: (tokens.logprobs, [1]), "metrics as a dict"),
        (lambda args, tokens: (tokens.logprobs, {"loss": 1}), "the trainer's own"),
        (lambda args, tokens: (tokens.logprobs, {"mine": "high"}), "'mine' as a number"),
    ],
)
async def test_a_loss_that_breaks_its_contract_is_named(tiny_model, hook, loss, message):
    async with open_learner(tiny_model, custom_loss_function_path=hook(loss)) as learner:
        with pytest.raises(RunError, match=f"custom_loss_function_path.*{message}"):
            await step(learner, groups(1))


@pytest.mark.parametrize(("advantages", "message"), [([0] * 6 + [math.nan], "not finite"), ([1, 2, 3], "3")])
def test_advantages_that_do_not_fit_are_named(advantages, message):
    [each, _] = samples = groups(1)
    with pytest.raises((RunError, ValueError), match=message):
        each.branches[0].advantages = advantages
        to_train_batch(config(), samples)
