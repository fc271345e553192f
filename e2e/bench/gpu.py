"""A training step on layers of Qwen3-8B's shape, against plain transformers with SDPA on the same rows.

The weights are random. `--tiny` runs both sides on a CPU.
"""

import random
import statistics
import tempfile
import time

import torch
import transformers

from e2e.bench.common import apart
from e2e.simulated import is_simulated
from harness.hardware.devices import Hardware
from harness.models.loading import load_model
from harness.trainer.memory_plan import plan_memory
from harness.trainer.packing import pack
from harness.trainer.speed import flop_counter, peak_flops
from harness.trainer.trainer import Trainer
from tests.helpers.passes import share
from tests.helpers.shapes import shape_of
from tests.helpers.support import TINY_SHAPE, config
from tests.helpers.trainer import row

WARM_UP, TIMED = 2, 3
FULL = {"shape": {"num_hidden_layers": 4}, "row": 2048, "budget": 16_384, "hardware": Hardware("cuda", "bfloat16")}
TINY = {"shape": TINY_SHAPE, "row": 32, "budget": 256, "hardware": Hardware("cpu", "float32")}


def make_model(folder, size):
    shape = transformers.AutoConfig.from_pretrained(shape_of("Qwen/Qwen3-8B", folder, **size["shape"]))
    torch.manual_seed(0)
    with torch.device(size["hardware"].device):
        transformers.AutoModelForCausalLM.from_config(shape).save_pretrained(folder)


def make_rows(size):
    """Two full micro-batches, all trained, as the plan assumes. They share nothing, so both sides do the same work."""
    rng = random.Random(0)
    count = 2 * size["budget"] // size["row"]
    return [row([i, *rng.choices(range(256), k=size["row"])], advantage=i % 2 - 0.4, logprob=-12) for i in range(count)]


def make_args(model, size, **trainer):
    return config(
        model=model, trainer={"micro_batch_tokens": size["budget"], "clip_low": 1, "clip_high": 1e9, **trainer}
    )


def measure(step, model, rows, device):
    """`step` returns its loss."""
    seconds = []
    losses = []
    for _ in range(WARM_UP + TIMED):
        started = time.perf_counter()
        losses.append(step())
        if device == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    median = statistics.median(seconds[WARM_UP:])
    trees = [pack([each]) for each in rows]
    figures = {"first_loss": losses[0], "tokens_per_s": sum(len(tree.tokens) for tree in trees) / median}
    if device == "cuda":
        figures |= {"card": torch.cuda.get_device_name(), "peak_gb": torch.cuda.max_memory_allocated() / 1e9}
    if peak := peak_flops(torch.device(device)):
        flops = sum(flop_counter(model).of(0, len(tree.tokens), len(tree.targets)) for tree in trees)
        figures["mfu"] = flops / median / peak
    return figures


def planned(model, size):
    """Planning runs autograd, which a process forked afterwards could not use."""
    return plan_memory(make_args(model, size), size["hardware"], None).peak


def ours(model, size, compiled):
    trainer = Trainer(make_args(model, size, compile=compiled), size["hardware"])
    rows = make_rows(size)

    def step():
        loss = trainer.backward(share(trainer, rows), 0)["train/loss"]
        trainer.clip_gradient()
        trainer.update()
        return loss

    return measure(step, trainer.model, rows, size["hardware"].device)


def plain(folder, size):
    """Float32 weights under autocast, as ours are. Two rows a pass, since it holds all of their logits."""
    device = size["hardware"].device
    model = load_model(folder, torch.float32).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, weight_decay=0, fused=True)
    rows = make_rows(size)
    tokens = torch.tensor([list(each.branch.tokens) for each in rows], device=device)
    advantages = torch.tensor([float(each.streams["advantages"]) for each in rows], device=device)

    def step():
        total = 0
        for ids, advantage in zip(tokens.split(2), advantages.split(2), strict=True):
            with torch.autocast(device, torch.bfloat16, device == "cuda"):
                logits = model(ids[:, :-1], use_cache=False).logits
            logprobs = logits.float().log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
            loss = -((logprobs + 12).exp() * advantage[:, None]).sum() / tokens[:, 1:].numel()
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return float(total)

    return measure(step, model, rows, device)


def compare(tiny):
    if not tiny and (is_simulated() or not torch.cuda.device_count()):
        raise SystemExit("this benchmark needs a real GPU with 80 GB")
    size = TINY if tiny else FULL
    with tempfile.TemporaryDirectory() as folder:
        apart(make_model, folder, size)
        planned_gb = apart(planned, folder, size) / 1e9
        mine = apart(ours, folder, size, False) | {"planned_gb": planned_gb}
        baseline = apart(plain, folder, size)
        compiled = {} if tiny else {"ours_compiled": apart(ours, folder, size, True)}
    assert abs(mine["first_loss"] / baseline["first_loss"] - 1) < 0.05, f"not the same work: {mine} {baseline}"
    result = {"ratio": mine["tokens_per_s"] / baseline["tokens_per_s"], "ours": mine, **compiled, "baseline": baseline}
    return result if tiny else result | {"peak_over_plan": mine["peak_gb"] / planned_gb}
