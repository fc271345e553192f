"""Tokens that real SGLang prefills for multi-turn rollouts with room for a quarter of them, over room for all."""

import math
import re
import tempfile
import time
from pathlib import Path

from e2e.bench.common import apart
from harness import Status
from harness.engines.sglang import admission
from harness.state.compact import token_count
from tests.helpers.support import config, make_tiny_model, task_source

IN_FLIGHT, STEPS, TURNS, RESULT, PROMPT, REPLY = 32, 3, (7, 15), 160, 256, 8
MEAN_TOKENS = PROMPT + sum(TURNS) // 2 * (RESULT + REPLY + 20)
"""A rollout ends at about this length, with the template's text."""
ROOM_FOR_ALL = 2 * IN_FLIGHT * MEAN_TOKENS
SHAPE = {"hidden_size": 256, "intermediate_size": 768, "head_dim": 64, "max_position_embeddings": 4096}


def prefilled(log):
    """The server's own count."""
    return sum(map(int, re.findall(r"#new-token: (\d+)", log.read_text())))


async def side(model, cache_tokens, admits, in_flight=IN_FLIGHT, steps=STEPS, turns=TURNS):
    from harness.engines.start import open_engine
    from harness.rollout.hooks import Hooks
    from harness.rollout.manager import RolloutManager
    from harness.workers.admission import Admission
    from harness.workers.caller import RolloutCaller

    if not admits:
        admission.USABLE = math.inf
    env = {"taskset": {"id": "waiting-env", "prompt_bytes": [PROMPT]}, "turns": turns, "result_bytes": RESULT}
    args = config(
        model=model,
        device="cpu",
        env=env | {"wait_s": 0.1, "spread": 0.7},
        engine={"type": "sglang", "args": {"max_total_tokens": cache_tokens}},
        sampling={"max_tokens": REPLY},
        n_samples_per_prompt=4,
        rollout_batch_size=in_flight // 4,
        max_in_flight=in_flight,
        rollout_workers=0,
        steps=steps,
    )
    worker = RolloutCaller(args)
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "logs/sglang-0.log")
        async with open_engine(args, Path(folder)) as worker.engine:
            await worker.start(["train"])
            manager = RolloutManager(args, Hooks(args), task_source(args), Admission(args, worker))
            counts, samples, started = [prefilled(log)], [], time.monotonic()
            for step in range(1, steps + 1):
                samples += (await manager.collect(step, 0)).samples
                counts.append(prefilled(log))
            seconds = time.monotonic() - started
            await worker.close()
    assert len(samples) == in_flight * steps and all(sample.status != Status.FAILED for sample in samples)
    return {
        "prefilled": counts[-1] - counts[0],
        "in_the_first_step": counts[1] - counts[0],
        "seconds": seconds,
        "mean_tokens": sum(token_count(sample.branches[-1]) for sample in samples) / len(samples),
    }


def compare(tiny):
    with tempfile.TemporaryDirectory() as folder:
        model = make_tiny_model(Path(folder), **SHAPE)
        if tiny:
            return {"ours": apart(side, model, 4096, True, 4, 1, (2, 2))}
        quarter = IN_FLIGHT * MEAN_TOKENS // 4
        ours, without, roomy, roomy_without = (
            apart(side, model, tokens, admits) for tokens in (quarter, ROOM_FOR_ALL) for admits in (True, False)
        )
    return {
        "ratio": ours["prefilled"] / roomy["prefilled"],
        "ratio_in_the_first_step": ours["in_the_first_step"] / roomy["in_the_first_step"],
        "ratio_without_admission": without["prefilled"] / roomy["prefilled"],
        "ours": ours,
        "without_admission": without,
        "room_for_all": roomy,
        "room_for_all_without_admission": roomy_without,
    }
