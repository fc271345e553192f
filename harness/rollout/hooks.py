"""Users' functions: imported and checked at start-up, and named when they break their contract."""

import inspect

from harness.activity import tracked
from harness.aio import in_thread, is_async
from harness.algorithms.custom_loss import CustomLoss
from harness.config.functions import blame, check_signature, import_function
from harness.config.schema import Config
from harness.errors import EngineError, RunError, UsageError, first_error
from harness.rollout.sampler import TaskSampler
from harness.seeds import TaskRandomness
from harness.tenant import Contained, Escaped


class Hook:
    """`fn(args, value)`, which the config's `key` names. With `may_be_class`, also `Class(args)(value)`."""

    def __init__(self, args: Config, key: str, parameter: str, *, may_be_class: bool = False) -> None:
        path = getattr(args, key)
        self._waited_for = "rollout function" if key == "rollout_function_path" else f"the hook {path}"
        self._name = f"{key} = {path!r}"
        # Its module may import an environment, and a rollout function may make its own tasks as it is built.
        with TaskRandomness(args.seed):
            self.fn = import_function(path, key)
        if may_be_class and inspect.isclass(self.fn):
            with TaskRandomness(args.seed):
                self._build(args)
            self._leading: tuple[Config, ...] = ()
            check_signature(self._name, self.fn, parameter)
        else:
            self._leading = (args,)
            check_signature(self._name, self.fn, "args", parameter)

    def _build(self, args: Config) -> None:
        check_signature(self._name, self.fn, "args")
        try:
            self.fn = self.fn(args)
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(blame(self._name, error)) from None

    async def __call__(self, value: object) -> object:
        try:
            with tracked(self._waited_for), Contained():
                if is_async(self.fn):
                    return await self.fn(*self._leading, value)
                result = await in_thread(self.fn, *self._leading, value)
                return await result if inspect.isawaitable(result) else result
        except Escaped as escaped:
            raise RunError(blame(self._name, first_error(escaped.__cause__ or escaped))) from None
        except Exception as raised:
            error = first_error(raised)
            if isinstance(error, EngineError | UsageError):
                raise error from None
            raise RunError(blame(self._name, error)) from None

    def broke_contract(self, what: str) -> RunError:
        return RunError(f"{self._name} {what}")


class Hooks:
    """The hooks that run in the manager. Each is None unless the config names it."""

    def __init__(self, args: Config) -> None:
        def load(key: str, parameter: str) -> Hook | None:
            return Hook(args, key, parameter) if getattr(args, key) else None

        self.dynamic_filter = load("dynamic_sampling_filter_path", "group")
        self.sample_filter = load("rollout_sample_filter_path", "groups")
        self.all_samples = load("rollout_all_samples_process_path", "groups")
        self.advantages = load("custom_reward_post_process_path", "groups")
        self.convert = load("custom_convert_samples_to_train_data_path", "samples")
        self.task_sampler = TaskSampler(args, args.task_sampler_path) if args.task_sampler_path else None
        self.loss = CustomLoss(args, args.custom_loss_function_path) if args.custom_loss_function_path else None
        """Only so that a wrong one is refused early. Each rank loads its own."""
