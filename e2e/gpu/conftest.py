import pytest
import torch


def pytest_runtest_setup(item):
    needed = next(item.iter_markers("gpus")).args[0]
    if (found := torch.cuda.device_count()) < needed:
        pytest.skip(f"{item.name} needs {needed} GPU(s), and there are {found}")
