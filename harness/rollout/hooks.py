"""Users' functions: imported and checked at start-up, and named when they break their contract."""

import inspect

from harness.algorithms.custom_loss import CustomLoss
from harness.config.functions import blame, build_hook, check_signature, load_hook
from harness.config.schema import Config
from harness.errors import EngineError, RunError, UsageError, first_error
from harness.rollout.sampler import TaskSampler
from harness.runtime.activity import tracked
from harness.runtime.aio import in_thread, is_async
from harness.runtime.scope import CatchFatalExit, FatalExit


class Hook:
    """A hook is the `fn(args, value)` that the config's `key` names, or with `may_be_class` a `Class(args)(value)`."""

    def __init__(self, args: Config, key: str, parameter: str, *, may_be_class: bool = False) -> None:
        path = getattr(args, key)
        self._waited_for = "rollout function" if key == "rollout_function_path" else f"the hook {path}"
        self._name = f"{key} = {path!r}"
        self.fn = load_hook(args, key)
        if may_be_class and inspect.isclass(self.fn):
            self.fn = build_hook(self._name, self.fn, args)
            self._leading: tuple[Config, ...] = ()
            check_signature(self._name, self.fn, parameter)
        else:
            self._leading = (args,)
            check_signature(self._name, self.fn, "args", parameter)

    async def __call__(self, value: object) -> object:
        try:
            with tracked(self._waited_for), CatchFatalExit():
                if is_async(self.fn):
                    return await self.fn(*self._leading, value)
                result = await in_thread(self.fn, *self._leading, value)
                return await result if inspect.isawaitable(result) else result
        except FatalExit as fatal:
            raise RunError(blame(self._name, first_error(fatal.__cause__ or fatal))) from None
        except Exception as raised:
            error = first_error(raised)
            if isinstance(error, EngineError | UsageError):
                raise error from None
            # With its frames, for a debugger, and without its own message, which may hold a secret.
            raise RunError(blame(self._name, error)).with_traceback(error.__traceback__) from None

    def broke_contract(self, what: str) -> RunError:
        return RunError(f"{self._name} {what}")


class Hooks:
    """These hooks run in the manager. Each is None unless the config names it."""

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

    @property
    def any_in_the_job(self) -> bool:
        """Whether there is any that runs in the job's own process, as a batch is gathered or learnt from."""
        on_groups = (self.dynamic_filter, self.sample_filter, self.all_samples, self.advantages, self.convert)
        return any((*on_groups, self.task_sampler, self.loss))
