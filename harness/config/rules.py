"""What a config must satisfy for each job, beyond the types of its keys."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from harness.config.schema import Config, EnvConfig, SamplingConfig, Table
from harness.errors import UsageError

log = logging.getLogger(__name__)

MAX_REPLAYED_TOP_K = 1024
"""Ties add to it, and SGLang aborts a request that keeps more than 4,096 ids."""

_UNPROVED_SERVER_FLAGS = {
    ("dp_size", "data_parallel_size", "attn_dp_size", "attention_data_parallel_size"): "start more servers instead",
    ("ep_size", "expert_parallel_size", "ep"): "use tensor parallelism instead",
    ("pp_size", "pipeline_parallel_size"): "use tensor parallelism instead",
    ("quantization",): "serve the model's own weights instead",
}
"""With these SGLang holds weights in a way that no update can be proved against. Each has all its spellings."""


def changed_keys(table: Table, among: Iterable[str] | None = None) -> list[str]:
    """The keys that differ from their defaults. A run's `config.toml` writes every key, so being set means nothing."""
    fields = type(table).model_fields
    return [key for key in among or fields if getattr(table, key) != fields[key].default]


def check_trainable(args: Config, sampling: SamplingConfig) -> None:
    """`sampling` is the run's, a seat's, or that of a custom rollout function's request."""
    if sampling.temperature == 0:
        raise UsageError("training needs sampling.temperature above 0: greedy replies have no gradient")
    if sampling.penalized:
        raise UsageError("training refuses sampling penalties: the trainer could not repeat the logprobs")
    check_cut(args, sampling)


def check_cut(args: Config, sampling: SamplingConfig) -> None:
    """Refuses a `top_p` or `top_k` that the trainer could not replay."""
    if sampling.cuts and not args.trainer.sampling_replay:
        raise UsageError(
            "with trainer.sampling_replay = false, top_p and top_k would bias the gradient: remove that key, or the cut"
        )
    if sampling.cuts and not is_replayable(sampling):
        raise UsageError(
            f"training with top_p or top_k needs a sampling.top_k from 1 to {MAX_REPLAYED_TOP_K:,}, which bounds "
            "the ids that are stored for each token: set one beside top_p, or cut only in eval.sampling"
        )


def is_replayable(sampling: SamplingConfig) -> bool:
    """Says whether an engine can report the ids that it keeps for each token."""
    return 0 < sampling.top_k <= MAX_REPLAYED_TOP_K


def seat_samplings(env: EnvConfig) -> dict[str, dict[str, Any]]:
    """Returns the `sampling` tables that the recipe gives the seats which have no endpoint of their own."""
    return {
        seat: table["sampling"]
        for seat, table in env.extras.items()
        if isinstance(table, dict) and isinstance(table.get("sampling"), dict) and not table.get("client")
    }


def longest_turn(args: Config) -> int:
    """Returns the largest `max_tokens` that the recipe gives a seat in training."""
    default = args.sampling.max_tokens
    limits = []
    for seats in map(seat_samplings, args.env):
        limits += [int(seats.get(name, {}).get("max_tokens") or default) for name in {"agent", *seats}]
    return max(limits, default=default)


def check_servable(args: Config, sampling: SamplingConfig) -> None:
    if sampling.penalized and args.engine.type == "embedded" and not args.client.base_url:
        raise UsageError("the embedded engine has no sampling penalties; use engine.type = 'sglang'")


def check_server_flags(flags: Mapping[str, Any], source: str) -> None:
    """Refuse servers that training could not update. `flags` are those asked for, or those that a server reports."""
    for names, remedy in _UNPROVED_SERVER_FLAGS.items():
        for name in names:
            if flags.get(name) not in (None, False, 1, "1"):
                raise UsageError(
                    f"{source} has {name} = {flags[name]!r}, with which updates cannot be proved; to train, {remedy}"
                )


def check_has_tasks(args: Config, envs: list[EnvConfig]) -> None:
    if not envs and args.has_default_rollouts:
        raise UsageError("the recipe needs an [[env]], or a rollout_function_path of its own")


def evaluates_while_training(args: Config) -> bool:
    return has_held_out_tasks(args) and args.eval.interval != 0


def has_held_out_tasks(args: Config) -> bool:
    """Without any environment, the first `eval.n_tasks` integers are the held-out tasks."""
    return bool(args.eval.envs or (args.eval.n_tasks and not args.env))


def is_on_a_cluster(args: Config) -> bool:
    """An eval of a chat endpoint needs none."""
    return args.cluster is not None and not args.client.base_url


def worker_count(args: Config) -> int:
    """Counts the processes that play rollouts. With 0, the job's own does."""
    if args.cluster and is_on_a_cluster(args):
        if args.rollout_workers not in (None, args.cluster.rollout_workers):
            raise UsageError("with [cluster], set cluster.rollout_workers and not rollout_workers")
        return args.cluster.rollout_workers
    if args.rollout_workers is None:
        return int(args.has_default_rollouts)
    return args.rollout_workers


def _check_any_training(args: Config) -> None:
    if args.client.base_url:
        raise UsageError("client.base_url is for `harness eval`: training needs an engine's exact tokens")
    if args.engine.type == "sglang" and not args.engine.urls:
        check_server_flags(args.engine.args, "engine.args")
    if need := unmet_for_colocation(args):
        raise UsageError(f"cluster.colocate needs {need}")
    if args.resume and args.output_dir is None:
        raise UsageError("--resume needs --output-dir, the folder of the run")
    if (args.keep_best or "").startswith("eval/") and (
        args.load_debug_rollout_data or not evaluates_while_training(args)
    ):
        raise UsageError("keep_best names an eval's metric, but this run has no evals: add [[eval.envs]], or unset it")
    if args.eval.interval and not has_held_out_tasks(args) and not args.load_debug_rollout_data:
        remedy = "add [[eval.envs]]" if args.env else "set eval.n_tasks"
        raise UsageError(f"eval.interval is set, but there is nothing to evaluate: {remedy}, or unset it")


def unmet_for_colocation(args: Config) -> str | None:
    if not (cluster := args.cluster) or not cluster.colocate:
        return None
    engine = args.engine
    served_on = cluster.servers * cluster.gpus_per_server
    needs = {
        "max_staleness = 0: nothing can be sampled during a step": not args.max_staleness,
        "servers of its own, and not engine.urls": not engine.urls,
        "servers that release their memory: remove engine.release_memory": engine.release_memory is not False,
        "another engine.weight_transfer: NCCL cannot broadcast within one GPU": engine.weight_transfer != "broadcast",
        f"as many GPUs for cluster.servers as for cluster.trainer_ranks, and they have {served_on} and "
        f"{cluster.trainer_ranks * cluster.gpus_per_rank}": served_on == cluster.trainer_ranks * cluster.gpus_per_rank,
    }
    return next((need for need, is_met in needs.items() if not is_met), None)


def check_supervised(args: Config) -> None:
    if args.sft.data is None:
        raise UsageError("`harness sft` needs --sft.data: a run folder, or JSON Lines of messages")
    if args.load_debug_rollout_data:
        raise UsageError("load_debug_rollout_data is for `harness train`; give the folder as sft.data")
    _check_any_training(args)


def check_training(args: Config) -> None:
    check_trainable(args, args.sampling)
    _check_any_training(args)
    trainer = args.trainer
    if not args.load_debug_rollout_data:
        check_has_tasks(args, args.env)
        if trainer.routing_replay and args.engine.type != "sglang":
            raise UsageError("trainer.routing_replay needs engine.type = 'sglang'")
        if args.engine.release_memory and args.max_staleness:
            raise UsageError("engine.release_memory needs max_staleness = 0: nothing can be sampled during a step")
    if trainer.advantage == "none" and not (args.teacher.is_set or args.custom_reward_post_process_path):
        raise UsageError("trainer.advantage = 'none' leaves nothing to learn from: set teacher.model or teacher.urls")
    if args.n_samples_per_prompt < 2 and trainer.advantage != "none":
        raise UsageError("training needs n_samples_per_prompt of 2 or more: a group is its own baseline")
    if trainer.updates_per_batch > args.rollout_batch_size:
        raise UsageError("trainer.updates_per_batch is above rollout_batch_size: each update needs a group of its own")
    penalty = trainer.length_penalty
    if penalty.coef and penalty.start >= (penalty.end or args.sampling.max_tokens):
        raise UsageError("trainer.length_penalty.start must be below its end, or without one below sampling.max_tokens")


def without_reinforcement(args: Config) -> Config:
    """For `harness sft`, which may share a recipe with `harness train`: a copy less what only rollouts can use."""
    defaults = Config()
    trainer_keys: tuple[str, ...] = (
        "updates_per_batch",
        "routing_replay",
        "sampling_replay",
        "importance_weight",
        "kl_coef",
        "entropy_coef",
    )
    if args.trainer.loss_aggregation == "constant":  # It divides by a limit on sampling.
        trainer_keys += ("loss_aggregation",)
    trainer = args.trainer.model_copy(update={key: getattr(defaults.trainer, key) for key in trainer_keys})
    dropped = {key: getattr(defaults, key) for key in ("teacher", "custom_loss_function_path", "task_sampler_path")}
    return args.model_copy(update=dropped | {"trainer": trainer})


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
        idle("", args, ["rope_scaling"], "with client.base_url")
    elif engine.type == "embedded":
        idle("engine.", engine, (*launching, "weight_transfer", "release_memory"), "on the embedded engine")
    else:
        idle("engine.", engine, ["max_batch_size"], "on SGLang")
        if args.cluster:
            idle("engine.", engine, ["release_memory"], "with [cluster]; see cluster.colocate")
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
    trainer = args.trainer
    if trainer.lr_schedule == "constant":
        idle("trainer.", trainer, ["min_lr"], "while trainer.lr_schedule is 'constant'")
    if trainer.importance_weight != "masked":
        idle("trainer.", trainer, ["importance_min"], "unless trainer.importance_weight is 'masked'")
    if trainer.importance_weight == "none":
        idle("trainer.", trainer, ["importance_max"], "without trainer.importance_weight")
    if not trainer.length_penalty.coef:
        idle("trainer.length_penalty.", trainer.length_penalty, None, "while its coef is 0")
    elif args.custom_reward_post_process_path or trainer.advantage == "none":
        idle("trainer.length_penalty.", trainer.length_penalty, ["coef"], "where no estimator makes the advantages")
    if args.custom_loss_function_path:
        idle("trainer.", trainer, ["loss"], "with custom_loss_function_path")
    if not args.teacher.is_set:
        idle("teacher.", args.teacher, None, "without teacher.model or teacher.urls")
    if trainer.warmup_steps > args.steps:
        log.warning("trainer.warmup_steps is above steps, so the rate never reaches trainer.lr")
    if not args.wandb.project:
        idle("wandb.", args.wandb, None, "without wandb.project")
    if args.cluster and args.device != "auto" and (args.device == "cuda") != bool(args.cluster.gpus_per_rank):
        idle("", args, ["device"], "with [cluster]; see cluster.gpus_per_rank and gpus_per_server")
