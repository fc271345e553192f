"""SmolLM2-135M-Instruct really learns, by the commands that a user would type."""

import pytest

from tests.support import harness, metrics


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("key-lookup", ""),
        ("key-lookup", "--max-staleness 2 --trainer.lora.rank 16 --trainer.lr 2e-4 --eval.interval None"),
        pytest.param("file-hunt", "--eval.interval None", marks=pytest.mark.needs("bwrap")),
    ],
    ids=["key-lookup", "key-lookup, overlapped, with LoRA", "file-hunt"],
)
def test_held_out_pass_at_1_rises(tmp_path, name, flags):
    done = harness("train", name, *flags.split(), "--device", "cpu", "--output-dir", tmp_path, timeout=1800)
    assert done.returncode == 0, done.stderr
    lines = metrics(tmp_path)
    assert lines[0][f"eval/{name}/pass_groups"] == 32 and f"eval/{name}/pass@4" in lines[0]
    assert lines[0][f"eval/{name}/pass@1"] <= 0.4 and lines[-1][f"eval/{name}/pass@1"] >= 0.85
    assert max(line["train/logprob_gap"] for line in lines if "train/logprob_gap" in line) < 1e-3
