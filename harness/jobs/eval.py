"""`harness eval`: pass@k with a confidence interval, and failures by cause."""

import logging
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import AsyncExitStack
from statistics import fmean

from harness.config.rules import check_has_tasks
from harness.config.schema import Config
from harness.errors import RunError
from harness.jobs.progress import Progress
from harness.jobs.services import open_services
from harness.rollout.hooks import Hooks
from harness.rollout.manager import RolloutManager
from harness.rollout.passk import confidence_interval, is_scored, pass_by_group
from harness.rollout.tasks import eval_draws
from harness.seeds import seed_globals
from harness.state import RolloutState, Status
from harness.store.folder import RunFolder, choose_folder, dated_folder, holds_a_run
from harness.store.trackers import Trackers, chosen_trackers
from harness.workers.local import RolloutWorker

log = logging.getLogger(__name__)


async def evaluate(args: Config) -> None:
    envs = args.eval.envs or args.env
    check_has_tasks(args, envs)
    chosen_trackers(args)
    # A recipe's output_dir may hold its training run, which an eval must leave as it is.
    path = (
        dated_folder(args.output_dir / "evals")
        if args.output_dir and holds_a_run(args.output_dir)
        else choose_folder(args)
    )
    args = args.model_copy(update={"output_dir": path})
    async with AsyncExitStack() as stack:
        seed_globals(args.seed, "tasks")
        hooks, draws, worker = Hooks(args), eval_draws(args, envs), RolloutWorker(args)
        stack.push_async_callback(worker.close)
        await worker.check("eval", draws)
        folder = RunFolder(args, path)
        stack.callback(folder.close)
        log.info("run folder: %s", path)
        services = await open_services(args, stack)
        engine = await services.engine(path, training=False)
        manager = RolloutManager(args, hooks, None, await services.workers(worker, engine))
        stack.push_async_callback(manager.close)
        folder.begin(0)
        trackers, progress = Trackers(args, path, 0), Progress(0, 0)
        stack.callback(trackers.close)
        stack.callback(progress.close)
        progress.doing, started = "eval", time.monotonic()
        rollouts = await manager.evaluate(draws, 0, 0)
        await folder.write_rollouts(0, "eval", rollouts.samples)
        trackers.log(folder.write_metrics(0, rollouts.metrics | {"time/eval": time.monotonic() - started}))
    for env in dict.fromkeys(sample.env for sample in rollouts.samples):
        print("\n".join(_report(args, str(env), [sample for sample in rollouts.samples if sample.env == env])))
    if not any(map(is_scored, rollouts.samples)):
        raise RunError("every rollout failed")


def _report(args: Config, env: str, samples: list[RolloutState]) -> Iterator[str]:
    n = args.eval.n_samples or args.n_samples_per_prompt
    yield f"{env}: {len({sample.group_index for sample in samples})} tasks x {n} episodes"
    for name, estimates in pass_by_group(samples, n, args.pass_threshold).items():
        low, high = confidence_interval(estimates)
        yield f"  {name:<9}{fmean(estimates):.3f}  (95% interval {low:.3f} to {high:.3f})"
    if rewards := [sample.reward or 0 for sample in samples if is_scored(sample)]:
        yield f"  reward   {fmean(rewards):.3f}"
    for status in (Status.TRUNCATED, Status.FAILED):
        chosen = [sample for sample in samples if sample.status == status]
        yield f"  {status} {len(chosen)} of {len(samples)}"
        for cause, count in Counter(sample.cause for sample in chosen).most_common():
            example = next(sample.error for sample in chosen if sample.cause == cause)
            yield f"    {cause}: {count}" + (f", such as {example[:200]!r}" if example else "")
