"""Find a value in the files of a box, with a real shell."""

import random
import re
from collections.abc import Iterator
from typing import Literal

import verifiers.v1 as vf
from pydantic import Field

__all__ = ["FileHuntTaskset"]

NAMES = (  # noqa: SIM905
    "book fish tree star door ship cat map rock wind bird farm house river table water light music "
    "paper road city game ball food fire snow rain gold box car dog hand king land mail plant sand "
    "train wall wood bank card film park"
).split()
FOLDERS = ("data", "docs", "files", "home", "logs", "notes")
EVAL_NAMES = 12

SYSTEM_PROMPT = "Read files to find the code. Then reply ANSWER and the code."

# A 135M model does not find the protocol without one worked example.
EXAMPLE: vf.Messages = [
    vf.UserMessage(content="Find the code in moon.txt, in the folder sky"),
    vf.AssistantMessage(content="```bash\ncat sky/moon.txt\n```"),
    vf.UserMessage(content="code 582"),
    vf.AssistantMessage(content="ANSWER 582"),
]


class FileHuntData(vf.TaskData):
    files: dict[str, str]
    code: int


class FileHuntTask(vf.Task[FileHuntData]):
    NEEDS_CONTAINER = True

    async def setup(self, trace: vf.Trace, runtime: vf.Runtime) -> None:
        for path, text in self.data.files.items():
            await runtime.write(path, text.encode())

    @vf.reward(weight=0.25)
    async def found(self, trace: vf.Trace) -> float:
        """Whether a command showed the code: any message after the first reply that the model did not write."""
        first = next((i for i, node in enumerate(trace.nodes) if node.sampled), len(trace.nodes))
        shown = (str(node.message.content) for node in trace.nodes[first:] if not node.sampled)
        return float(any(f"code {self.data.code}" in text for text in shown))

    @vf.reward(weight=0.75)
    async def answered(self, trace: vf.Trace) -> float:
        return float(re.search(rf"(?:^|\n)ANSWER {self.data.code}\.?$", trace.last_reply) is not None)


class FileHuntConfig(vf.TasksetConfig):
    level: int = Field(1, ge=1, le=3)
    """1 names the file and its folder. 2 names only the file. 3 gives a trail of notes, each naming the next."""
    split: Literal["train", "eval"] = "train"
    """The splits share no file name."""
    num_tasks: int = 512
    seed: int = 0


class FileHuntTaskset(vf.Taskset[FileHuntTask, FileHuntConfig]):
    def load(self) -> Iterator[FileHuntTask]:
        config = self.config
        rng = random.Random(f"{config.split}-{config.level}-{config.seed}")
        pool = NAMES[:EVAL_NAMES] if config.split == "eval" else NAMES[EVAL_NAMES:]
        for _ in range(config.num_tasks):
            yield FileHuntTask(_make(rng, rng.sample(pool, 9), config.level), config.task)


def _make(rng: random.Random, names: list[str], level: int) -> FileHuntData:
    codes = rng.sample(range(100, 1000), len(names))
    folders = ["/".join(rng.sample(FOLDERS, min(level, 2))) for _ in names]
    paths = [f"{folder}/{name}.txt" for folder, name in zip(folders, names, strict=True)]
    count = 3 if level == 1 else len(names)
    files = {paths[i]: f"code {codes[i]}\n" for i in range(count)}
    place = f"the folder {folders[0]}" if level == 1 else "some folder"
    question, code = f"Find the code in {names[0]}.txt, in {place}", codes[0]
    if level == 3:
        # Three trails, so that only following the right one tells the codes apart.
        for step in range(6):
            files[paths[step]] = f"go on to {names[step + 3]}.txt\n"
        question, code = f"Follow the notes from {names[0]}.txt, in some folder, to a code", codes[6]
    prompt = [*EXAMPLE, vf.UserMessage(content=question)]
    return FileHuntData(system_prompt=SYSTEM_PROMPT, prompt=prompt, files=files, code=code)
