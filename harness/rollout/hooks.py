"""Users' functions: imported and checked at start-up, and named when they break their contract."""

import importlib
import inspect
import traceback
from collections.abc import Callable
from typing import Any

from harness.aio import in_thread, is_async
from harness.config.schema import Config
from harness.errors import EngineError, RunError, UsageError, describe


def import_function(path: str, key: str) -> Callable[..., Any]:
    module, _, name = path.replace(":", ".").rpartition(".")
    if not module:
        raise UsageError(f"{key} = {path!r} is not a dotted path such as my_module.my_function")
    try:
        found = getattr(importlib.import_module(module), name)
    except Exception as error:
        raise UsageError(f"{key} = {path!r} cannot be imported: {describe(error)}") from None
    if not callable(found):
        raise UsageError(f"{key} = {path!r} is not a function")
    return found


def check_signature(fn: Callable[..., Any], name: str, *parameters: str) -> None:
    try:
        inspect.signature(fn).bind(*parameters)
    except TypeError as error:
        raise UsageError(f"{name} must take ({', '.join(parameters)}): {error}") from None


class Hook:
    def __init__(self, args: Config, key: str, parameter: str) -> None:
        self.name = f"{key} = {getattr(args, key)!r}"
        self.fn: Any = import_function(getattr(args, key), key)
        self._args: tuple[Config, ...] = (args,)
        if parameter == "request" and bool(inspect.isclass(self.fn)):
            check_signature(self.fn, self.name, "args")
            try:
                self.fn, self._args = self.fn(args), ()
            except UsageError:
                raise
            except Exception as error:
                raise UsageError(self._blame(error)) from None
        check_signature(self.fn, self.name, *["args"] * len(self._args), parameter)

    async def __call__(self, value: Any) -> Any:
        try:
            if is_async(self.fn):
                return await self.fn(*self._args, value)
            result = await in_thread(self.fn, *self._args, value)
            return await result if inspect.isawaitable(result) else result
        except Exception as error:
            while isinstance(error, ExceptionGroup):  # From a TaskGroup, whose first error ended it.
                error = error.exceptions[0]
            if isinstance(error, EngineError | UsageError):
                raise error from None
            raise RunError(self._blame(error)) from None

    def broke_contract(self, what: str) -> RunError:
        return RunError(f"{self.name} {what}")

    def _blame(self, error: Exception) -> str:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return f"{self.name} raised {describe(error)} ({frame.filename}:{frame.lineno})"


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
