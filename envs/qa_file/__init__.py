"""Your own questions and answers, from JSON Lines, CSV or Parquet."""

import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import verifiers.v1 as vf

from qa_file.maths import same_value
from qa_file.reading import read_pairs

__all__ = ["QaFileTaskset"]

INSTRUCTIONS = {
    "exact": "Answer the question. End with a line that holds only the answer.",
    "math": "Solve the problem. Put the final answer in \\boxed{}.",
}


class QaData(vf.TaskData):
    answer: str
    grader: Literal["exact", "math"]


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split()).removesuffix(".")


class QaTask(vf.Task[QaData]):
    @vf.reward
    async def correct(self, trace: vf.Trace) -> float:
        reply, answer = trace.last_reply, self.data.answer
        if self.data.grader == "math":
            return float(await same_value(answer, reply))
        last_line = re.sub(r"(?i)^(final )?answer:", "", reply.rpartition("\n")[2].strip())
        return float(_plain(answer) in (_plain(reply), _plain(last_line)))


class QaFileConfig(vf.TasksetConfig):
    path: Path | None = None
    question_column: str = "question"
    answer_column: str = "answer"
    grader: Literal["exact", "math"] = "exact"


class QaFileTaskset(vf.Taskset[QaTask, QaFileConfig]):
    def load(self) -> Iterator[QaTask]:
        config = self.config
        if config.path is None:
            raise ValueError("give your questions with --env.taskset.path FILE")
        for question, answer in read_pairs(config.path, config.question_column, config.answer_column):
            data = QaData(
                system_prompt=INSTRUCTIONS[config.grader],
                prompt=question,
                answer=answer,
                grader=config.grader,
            )
            yield QaTask(data, config.task)
