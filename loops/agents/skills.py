"""Gives our agents the skills of a task or a seat: folders that each have a `SKILL.md`."""

import re

import verifiers.v1 as vf
from verifiers.v1.types import content_text

_FRONT_MATTER = re.compile(r"\s*---\s*\n(.*?)\n---", re.DOTALL)
_LIST = 'for file in "$1"/SKILL.md "$1"/*/SKILL.md; do [ ! -f "$file" ] || printf "%s\\0" "$file"; done'
_TO_READ = "You have these skills. Where one fits the task, read its file first."
_TO_FOLLOW = "You have these skills. Where one fits the task, follow it."


def scratch_path(runtime: vf.Runtime, name: str) -> str:
    """Returns a path for a file of ours. On the host only the working folder is the rollout's own."""
    return f".{name}" if runtime.type == "subprocess" else f"/tmp/{name}"


async def with_skills(agent: vf.Harness, runtime: vf.Runtime, data: vf.TaskData) -> vf.TaskData:
    """Installs the skills, and returns the task with them in its system prompt.

    An agent with a shell is shown each file's path and front matter. One without is shown the whole file.
    """
    if not agent.config.skills:
        return data
    folder = scratch_path(runtime, "skills")
    await agent.install_skills(runtime, folder)
    listed = await runtime.run(["sh", "-c", _LIST, "sh", folder], {})
    parts = []
    for path in sorted(filter(None, listed.stdout.split("\0"))):
        text = (await runtime.read(path)).decode("utf-8-sig", errors="replace").strip()
        if agent.EXECUTES_CODE:
            front_matter = _FRONT_MATTER.match(text)
            text = f"{path}\n{front_matter[1].strip()}" if front_matter else path
        parts.append(text)
    text = "\n\n".join([_TO_READ if agent.EXECUTES_CODE else _TO_FOLLOW, *parts])
    # In a dialogue, a later turn's prompt is the conversation so far.
    so_far = data.prompt if isinstance(data.prompt, list) else ()
    if not parts or any(each.role == "system" and text in content_text(each.content) for each in so_far):
        return data
    return data.model_copy(update={"system_prompt": "\n\n".join(filter(None, [data.system_prompt, text]))})
