"""What an adapter reaches."""

from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch

from harness.errors import UsageError
from harness.models.experts import is_experts
from harness.models.loading import load_model
from harness.trainer import lora
from harness.trainer.export import Exporter
from harness.trainer.packing import pack
from tests.helpers.families import FAMILIES, make_family
from tests.helpers.passes import share
from tests.helpers.seeing import make_seeing
from tests.helpers.support import open_learner, weights
from tests.helpers.trainer import ROWS, gradient, make_trainer, plain_logprobs, step, trained_and_saved

ADAPTED = {"lr": 1e-2, "lora": {"rank": 2}}
MLP = ["gate_proj", "up_proj", "down_proj"]


def logprobs(trainer):
    return trainer.score(pack(ROWS[:1]), trainer.scorer).logprobs


@pytest.mark.parametrize("targets", [[], ["q_proj", *MLP]], ids=["by default", "by name"])
@pytest.mark.parametrize("family", ["Qwen3-MoE", "GLM-4 MoE", "gpt-oss", "qwen3_5_moe", "qwen3_vl_moe"])
async def test_the_routed_experts_change(tmp_path, family, targets):
    model = (make_family if family in FAMILIES else make_seeing)(tmp_path / "model", family)
    settings = ADAPTED | {"lora": {"rank": 2, "target_modules": targets}}
    trainer = await trained_and_saved(model, tmp_path / "saved", trainer=settings)
    before, after = weights(model), weights(tmp_path / "saved")

    def kinds(names):
        return {name.removesuffix(".weight").rpartition(".")[2] for name in names}

    experts = [name for name in before if ".experts." in name and "bias" not in name]
    assert kinds(name for name in experts if not before[name].equal(after[name])) == kinds(experts) != set()
    adapted = peft.PeftModel.from_pretrained(load_model(model, torch.float32), tmp_path / "saved/adapter")
    for loaded in (adapted, load_model(str(tmp_path / "saved"), torch.float32)):
        torch.testing.assert_close(plain_logprobs(loaded, ROWS[0]), logprobs(trainer), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["Qwen3-MoE", "gpt-oss"])
def test_a_save_in_the_middle_of_a_pass_disturbs_neither(tmp_path, family):
    trainer = make_trainer(make_family(tmp_path, family), **ADAPTED, activation_checkpointing=True)
    trainer.backward(share(trainer, ROWS), 0)
    trainer.update()
    copies = Exporter(trainer).of_copies({name: each.detach().clone() for name, each in trainer.trainable.items()})

    def read():
        return dict(copies.read(copies.specs("float32"), "float32"))

    def save(*_):
        hook.remove()  # So it is not there when the layer is computed again.
        with ThreadPoolExecutor() as thread:
            saved.update(thread.submit(read).result())

    expected, saved = (gradient(trainer, ROWS)[1], read()), {}
    experts = next(each for each in trainer.model.modules() if is_experts(each) and not hasattr(each, "base_layer"))
    hook = experts.register_forward_pre_hook(save)
    torch.testing.assert_close((gradient(trainer, ROWS)[1], saved), expected, atol=0, rtol=0)


def test_attention_alone_leaves_the_experts_out(tmp_path):
    trainer = make_trainer(make_family(tmp_path, "gpt-oss"), lora={"rank": 2, "target_modules": ["q_proj"]})
    assert all(".q_proj." in name for name in trainer.trainable)


@pytest.mark.filterwarnings("ignore:target_parameters")
@pytest.mark.parametrize(
    ("family", "targets", "idle"),
    [("GLM-4", MLP, "gate_proj, up_proj"), ("Qwen3-MoE", ["q_proj", "mlp.down_proj"], "mlp.down_proj")],
)
def test_a_target_that_reaches_nothing_is_refused(tmp_path, family, targets, idle):
    with pytest.raises(UsageError, match=f"no layer to adapt called {idle}$"):
        make_trainer(make_family(tmp_path, family), lora={"rank": 2, "target_modules": targets})


async def test_a_checkpoint_whose_adapter_left_the_experts_out_goes_on(tmp_path, monkeypatch):
    model = make_family(tmp_path / "model", "gpt-oss")
    with monkeypatch.context() as earlier:
        earlier.setattr(lora, "_chosen_experts", lambda *_: [])
        saved = await trained_and_saved(model, tmp_path / "saved", trainer=ADAPTED)
    async with open_learner(model, trainer=ADAPTED) as learner:
        await learner.load(tmp_path / "saved")
        trainer = learner.rank.trainer
        assert torch.equal(logprobs(trainer), logprobs(saved))
        await step(learner, ROWS)
    steps = {(".experts." in name, int(count)) for name, count in trainer.optimizer.steps.items()}
    assert steps == {(False, 2), (True, 1)}
