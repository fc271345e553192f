"""What a config must satisfy for each job, beyond the types of its keys."""

import logging
from collections.abc import Iterable

from harness.config.schema import DEFAULT_ROLLOUT_FUNCTION, Config, EnvConfig, SamplingConfig, Table
from harness.errors import UsageError

log = logging.getLogger(__name__)


def changed_keys(table: Table, among: Iterable[str] | None = None) -> list[str]:
    """The keys that differ from their defaults. A run's `config.toml` writes every key, so being set means nothing."""
    fields = type(table).model_fields
    return [key for key in among or fields if getattr(table, key) != fields[key].default]


def check_trainable(sampling: SamplingConfig) -> None:
    if sampling.temperature == 0:
        raise UsageError("training needs sampling.temperature above 0: greedy replies have no gradient")
    if sampling.penalized:
        raise UsageError("training refuses sampling penalties: the trainer could not repeat the logprobs")


def check_has_tasks(args: Config, envs: list[EnvConfig]) -> None:
    if not envs and args.rollout_function_path == DEFAULT_ROLLOUT_FUNCTION:
        raise UsageError("the recipe needs an [[env]], or a rollout_function_path of its own")


def has_held_out_tasks(args: Config) -> bool:
    """Without any environment, the first `eval.n_tasks` integers are the held-out tasks."""
    return bool(args.eval.envs or (args.eval.n_tasks and not args.env))


def is_on_a_cluster(args: Config) -> bool:
    """An eval of a chat endpoint needs none."""
    return args.cluster is not None and not args.client.base_url


def worker_count(args: Config) -> int:
    """Of the processes that play rollouts. With 0, the job's own does."""
    if args.cluster and is_on_a_cluster(args):
        if args.rollout_workers not in (None, args.cluster.rollout_workers):
            raise UsageError("with [cluster], set cluster.rollout_workers and not rollout_workers")
        return args.cluster.rollout_workers
    if args.rollout_workers is None:
        return int(args.rollout_function_path == DEFAULT_ROLLOUT_FUNCTION)
    return args.rollout_workers


def check_training(args: Config) -> None:
    check_trainable(args.sampling)
    if args.client.base_url:
        raise UsageError("client.base_url is for `harness eval`: training needs an engine's exact tokens")
    if args.resume and args.output_dir is None:
        raise UsageError("--resume needs --output-dir, the folder of the run")
    if args.load_debug_rollout_data:
        return
    check_has_tasks(args, args.env)
    if args.trainer.routing_replay and args.engine.type != "sglang":
        raise UsageError("trainer.routing_replay needs engine.type = 'sglang'")
    if args.engine.release_memory and args.max_staleness:
        raise UsageError("engine.release_memory needs max_staleness = 0: nothing can be sampled during a step")
    if args.n_samples_per_prompt < 2:
        raise UsageError("training needs n_samples_per_prompt of 2 or more: a group is its own baseline")
    if args.eval.interval and not has_held_out_tasks(args):
        remedy = "add [[eval.envs]]" if args.env else "set eval.n_tasks"
        raise UsageError(f"eval.interval is set, but there is nothing to evaluate: {remedy}, or unset it")
    if args.sampling.top_p < 1 or args.sampling.top_k > 0:
        log.warning("sampling.top_p and top_k bias training: logprobs are those before the cut")


def warn_of_idle_settings(args: Config) -> None:
    """Name what tunes a part that is switched off. It is no error: one flag may switch a recipe's part off."""

    def idle(prefix: str, table: Table, keys: Iterable[str] | None, why: str) -> None:
        for key in changed_keys(table, keys):
            log.warning("%s%s has no effect %s", prefix, key, why)

    engine = args.engine
    launching = ("servers", "args", "python")
    if args.client.base_url:
        idle("engine.", engine, None, "with client.base_url")
        idle("renderer.", args.renderer, None, "with client.base_url")
    elif engine.type == "embedded":
        idle("engine.", engine, (*launching, "weight_transfer", "release_memory"), "on the embedded engine")
    else:
        idle("engine.", engine, ["max_batch_size"], "on SGLang")
        if args.cluster:
            idle("engine.", engine, ["release_memory"], "with [cluster], where no GPU is shared")
        if engine.urls:
            idle("engine.", engine, launching, "on the servers of engine.urls")
        elif args.cluster:
            idle("engine.", engine, ["servers"], "with [cluster]; see cluster.servers")
    if not args.client.base_url:
        for key in args.client.extras:
            log.warning("client.%s has no effect without client.base_url", key)
    if not worker_count(args):
        idle("", args, ["worker_freeze_timeout_s", "worker_memory_mb"], "while no rollout_workers play")
    if not args.trainer.lora.rank:
        idle("trainer.lora.", args.trainer.lora, None, "while trainer.lora.rank is 0: all weights are trained")
    if not args.wandb.project:
        idle("wandb.", args.wandb, None, "without wandb.project")
    if args.cluster and args.device != "auto" and (args.device == "cuda") != bool(args.cluster.gpus_per_rank):
        idle("", args, ["device"], "with [cluster]; see cluster.gpus_per_rank and gpus_per_server")
