"""Written for Verifiers' default agent, which has a shell."""

import verifiers.v1 as vf

__all__ = ["ShellTaskset"]


class ShellTask(vf.Task[vf.TaskData]):
    @vf.reward
    async def made(self, runtime):
        return float((await runtime.run(["test", "-f", "made"], {})).exit_code == 0)


class ShellTaskset(vf.Taskset[ShellTask, vf.TasksetConfig]):
    def load(self):
        yield ShellTask(vf.TaskData(prompt="Make a file."))
