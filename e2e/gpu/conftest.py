import gc

import pytest
import torch

from e2e.simulated import is_simulated


def pytest_runtest_setup(item):
    needed = next(item.iter_markers("gpus")).args[0]
    if (found := torch.cuda.device_count()) < needed:
        pytest.skip(f"{item.name} needs {needed} GPU(s), and there are {found}; `make e2e-gpu` simulates them")
    if (mark := item.get_closest_marker("silicon")) and is_simulated():
        pytest.skip(f"{item.name} needs a real card: {mark.args[0]}")
    if (mark := item.get_closest_marker("simulation")) and not is_simulated():
        pytest.skip(f"{item.name} is for simulated cards: {mark.args[0]}")


@pytest.fixture(autouse=True)
def card_given_back():
    """Or this process would keep the memory that a later test's own processes need."""
    yield
    if torch.cuda.memory_reserved() > 2**30:
        gc.collect()
        torch.cuda.empty_cache()


def pytest_terminal_summary(terminalreporter):
    if is_simulated():
        terminalreporter.write_line("These tests ran on simulated cards, and on no GPU. See docs/reference/gpus.md.")
