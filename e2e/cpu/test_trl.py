"""From the same rollouts and rewards, our loss and gradient are those of TRL's GRPOTrainer."""

import json
import random
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from harness import Branch, RolloutState, to_train_batch
from harness.algorithms.advantages import set_advantages
from harness.hardware.devices import Hardware
from harness.models.loading import load_model
from harness.trainer.trainer import Trainer
from tests import helpers
from tests.helpers.passes import share
from tests.helpers.support import config, make_tiny_model
from tests.helpers.venvs import trl_python

pytestmark = pytest.mark.long

MAX_TOKENS, TEMPERATURE = 16, 0.7
REWARDS = [[0, 100, 100, 25], [100, 0, 0, 0], [50, -50, 75, 0]]
"""These are large, as TRL adds 1e-4 to a group's deviation, and we add 1e-6."""
CASES = {
    "the defaults": ({}, {}),
    "DAPO": ({"clip_high": 0.28}, {"epsilon_high": 0.28}),
    "GRPO": (
        {"loss_aggregation": "sequence", "kl_coef": 0.3},
        {"loss_type": "grpo", "beta": 0.3, "use_bias_correction_kl": False},
    ),
    "Dr. GRPO": (
        {"advantage": "dr_grpo", "loss_aggregation": "constant"},
        {"loss_type": "dr_grpo", "scale_rewards": "none"},
    ),
    "CISPO": ({"loss": "cispo", "clip_low": 1, "clip_high": 0.25}, {"loss_type": "cispo", "epsilon_high": 1.25}),
    "GSPO": (
        {"loss": "gspo", "loss_aggregation": "sequence", "clip_low": 0.05, "clip_high": 0.05},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.05},
    ),
    "an entropy bonus": ({"entropy_coef": 0.7}, {"entropy_coef": 0.7}),
}
"""Each has our settings, and TRL's."""
WITH_A_TIE = "the defaults, with a tied group"


def make_groups(model):
    """The rollouts are off-policy, and have a tool's tokens amid their own. The last group is tied."""
    rng = random.Random(0)
    groups = []
    for number, rewards in enumerate([*REWARDS, [100] * 4]):
        prompt = rng.choices(range(200), k=5 + number)
        groups.append([])
        for reward in rewards:
            mask = [0] * len(prompt) + [1] * rng.randint(1, 6) + [0] * rng.randint(0, 4) + [1] * rng.randint(1, 6)
            tokens = torch.tensor(prompt + rng.choices(range(200), k=len(mask) - len(prompt)))
            logprobs = (model(tokens[None]).logits[0, :-1] / TEMPERATURE).log_softmax(-1).gather(1, tokens[1:, None])
            sampled = [0.0, *(each + rng.gauss(0, 0.3) for each in logprobs[:, 0].tolist())]
            branch = Branch(tokens.tolist(), mask, sampled)
            groups[-1].append(RolloutState(reward=reward, group_index=number, branches=[branch]))
    return groups


def for_trl(settings, groups):
    samples = [sample for group in groups for sample in group]
    batch = {"prompt_ids": [], "completion_ids": [], "logprobs": [], "env_mask": []}
    for sample in samples:
        [branch] = sample.branches
        start = branch.loss_mask.index(1)
        parts = branch.tokens[:start], branch.tokens[start:], branch.logprobs[start:], branch.loss_mask[start:]
        for column, part in zip(batch.values(), parts, strict=True):
            column.append(list(part))
    shared = {"num_generations": 4, "max_completion_length": MAX_TOKENS, "temperature": TEMPERATURE}
    return settings | shared, batch | {"reward": [sample.reward for sample in samples]}


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    """The folder has a starting model, weights that have moved from it, and what TRL makes of each case."""
    folder = tmp_path_factory.mktemp("trl")
    policy = load_model(make_tiny_model(folder / "model"), torch.float32).requires_grad_(False)
    for each in policy.parameters():
        each += 0.03 * torch.randn_like(each)
    save_file({name: each.clone() for name, each in policy.state_dict().items()}, folder / "policy.safetensors")
    groups = make_groups(policy)
    cases = {name: for_trl(theirs, groups[:-1]) for name, (_, theirs) in CASES.items()}
    (folder / "cases.json").write_text(json.dumps(cases | {WITH_A_TIE: for_trl({}, groups)}))
    subprocess.run([trl_python(), "-I", Path(helpers.__file__).with_name("trl_gradients.py"), folder], check=True)
    return folder, groups


def assert_as_trl(folder, name, settings, groups, scale=1.0):
    sampling = {"temperature": TEMPERATURE, "max_tokens": MAX_TOKENS}
    args = config(model=str(folder / "model"), trainer=settings | {"micro_batch_tokens": 40}, sampling=sampling)
    trainer = Trainer(args, Hardware("cpu", "float32"))
    trainer.model.load_state_dict(load_file(folder / "policy.safetensors"))
    for group in groups:
        set_advantages(group, args.trainer)
    rows = to_train_batch(args, [sample for group in groups for sample in group]).rows
    report = trainer.backward(share(trainer, rows), 0)
    theirs = torch.load(folder / "found.pt")[name]
    ours = torch.cat([each.grad.flatten() for each in trainer.trainable.values()])
    expected = torch.cat([theirs["gradient"][name].flatten() for name in trainer.trainable])
    difference = float((scale * ours - expected).norm() / expected.norm())
    print(f"{name}: the loss is {report['train/loss']:.7f}, and the gradients differ by {difference:.1e}")
    assert 0 < report["train/clipped_fraction"] < 1
    assert scale * report["train/loss"] == pytest.approx(theirs["loss"], rel=2e-5)
    assert difference < 1e-5


@pytest.mark.parametrize("name", CASES)
def test_the_loss_and_the_gradient_are_trls(played, name):
    folder, groups = played
    assert_as_trl(folder, name, CASES[name][0], groups[:-1])


def test_a_tied_group_changes_only_the_scale(played):
    """TRL counts its tokens in the mean. We leave them out, and spend no time on them."""
    folder, groups = played
    tokens = [sum(sum(sample.branches[0].loss_mask) for sample in group) for group in groups]
    assert_as_trl(folder, WITH_A_TIE, {}, groups, scale=sum(tokens[:-1]) / sum(tokens))
