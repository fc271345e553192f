"""What a config must satisfy to train, and how it is written down."""

import logging
import re
from typing import Any

from harness.config.schema import DEFAULT_ROLLOUT_FUNCTION, Config, EnvConfig, SamplingConfig
from harness.errors import UsageError

log = logging.getLogger(__name__)

_SECRET_KEY = re.compile(
    r"(^|[_-])(api[_-]?key|secret|token|password|authorization|credentials?)$|(admin|access|secret)[_-]key$",
    re.IGNORECASE,
)
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/@\s]+(?=@)|(?<=[?&]key=)[^&\s]+|(?<=[_?&]token=)[^&\s]+")


def check_trainable(sampling: SamplingConfig) -> None:
    if sampling.temperature == 0:
        raise UsageError("training needs sampling.temperature above 0: greedy replies have no gradient")
    if sampling.penalized:
        raise UsageError("training refuses sampling penalties: the trainer could not repeat the logprobs")


def check_has_tasks(args: Config, envs: list[EnvConfig]) -> None:
    if not envs and args.rollout_function_path == DEFAULT_ROLLOUT_FUNCTION:
        raise UsageError("the recipe needs an [[env]], or a rollout_function_path of its own")


def check_training(args: Config) -> None:
    check_trainable(args.sampling)
    if args.client.base_url:
        raise UsageError("client.base_url is for `harness eval`: training needs an engine's exact tokens")
    if args.resume and args.output_dir is None:
        raise UsageError("--resume needs --output-dir, the folder of the run")
    if args.load_debug_rollout_data:
        return
    check_has_tasks(args, args.env)
    if args.n_samples_per_prompt < 2:
        raise UsageError("training needs n_samples_per_prompt of 2 or more: a group is its own baseline")
    if args.sampling.top_p < 1 or args.sampling.top_k > 0:
        log.warning("sampling.top_p and top_k bias training: logprobs are those before the cut")


def without_secrets(value: Any, key: str = "", hide: bool = False) -> Any:
    """A dumped config, less unset keys, headers, agents' variables and what is named like a secret."""
    if isinstance(value, dict):
        hide = hide or key == "headers"
        return {
            name: without_secrets(item, name, hide or (key == "harness" and name == "env"))
            for name, item in value.items()
            if item is not None
        }
    if isinstance(value, list):
        return [without_secrets(item, key, hide) for item in value if item is not None]
    if isinstance(value, str):
        return "<redacted>" if hide or _SECRET_KEY.search(key) else _URL_CREDENTIALS.sub("<redacted>", value)
    return value
