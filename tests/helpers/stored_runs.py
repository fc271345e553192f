"""Run folders with made-up rollouts, written by the real store, and a viewer on them."""

import contextlib
import threading

from harness import Branch, RolloutState, Status
from harness.rollout.metrics import count_fates, measure_eval, measure_training
from harness.state.compact import turns_by_mask
from harness.store import layout, parquet
from harness.store.folder import RunFolder
from harness.view.server import make_server
from tests.helpers.support import config, encode

SIZE = 8
TIMES = {"time/rollout": 6.0, "time/train": 3.0, "time/publish": 0.25, "time/step": 10.0}


def rollout(reward=0.0, reply="Hello", prompt="Hi", **fields):
    asked, said = encode(prompt), encode(reply)
    zeros = [0] * len(asked)
    usual = {
        "branches": [
            Branch(asked + said, zeros + [1] * len(said), zeros + [-0.01] * len(said), [0] * len(asked + said))
        ],
        "messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}],
    }
    return RolloutState(reward=reward, **usual | fields)


def failed(cause, error="It broke"):
    return rollout(None, status=Status.FAILED, cause=cause, error=error, fate="failed")


def padded(*samples, size=SIZE):
    """A group that begins with `samples`."""
    return [*samples, *(rollout(float(i % 2)) for i in range(len(samples), size))]


class MadeRun:
    def __init__(self, path, command="train", resumed_at=0, **settings):
        self.path = path
        self.args = config(**{"n_samples_per_prompt": SIZE} | settings)
        self.folder = RunFolder(self.args, path)
        self.folder.begin(resumed_at, command=command)
        self.folder.close()
        self._groups = self._samples = 0

    def step(self, step, train=(), evaluated=(), metrics=None):
        """Each of `train` and `evaluated` is a list of groups."""
        line = {}
        if train:
            samples = self._store(step, "train", train)
            line |= measure_training(self.args, samples) | count_fates(samples) | TIMES
        if evaluated:
            line |= measure_eval(self.args, self._store(step, "eval", evaluated)) | {"time/eval": 2.0}
        self.folder.write_metrics(step, line | (metrics or {}))

    def _store(self, step, mode, groups):
        for position, group in enumerate(groups):
            for sample in group:
                sample.step, sample.group_index, sample.index = step, self._groups, self._samples
                sample.env = sample.env or "custom"
                sample.task = group[0].task or f"{mode}-{position}"
                sample.fate = sample.fate or ("trained" if mode == "train" else "evaluated")
                sample.turns = sample.turns or turns_by_mask(sample.branches)
                self._samples += 1
            self._groups += 1
        samples = [sample for group in groups for sample in group]
        parquet.write(layout.Part(self.path, step, mode), samples, with_tokens=True)
        return samples


@contextlib.contextmanager
def viewer(*paths):
    with make_server(paths, 0) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
