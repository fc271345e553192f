import logging
import os
import shutil
import sys
import types

import pytest
from hypothesis import settings

from harness.runtime.garbage import freezing_new_objects
from harness.runtime.logs import warn_once
from harness.testing import ScriptedServer
from harness.workers.process.forkserver import running_fork_server
from tests.helpers.support import ADMIN_KEY, ANY_GAP, make_tiny_model, probe, real_server

pytest.register_assert_rewrite("tests.helpers.conversing", "tests.helpers.speakers")
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")

# Tests that start other processes need the test environments there too.
ROOT = os.path.dirname(__file__)
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.path.join(ROOT, "tests", "envs"), ROOT, os.environ.get("PYTHONPATH")])
)
logging.getLogger("c10d-NullHandler-dcp_logger").disabled = True  # It buries a failure under lines about each save.

PROGRAMS = {
    "bwrap": "sudo apt-get install bubblewrap",
    "skopeo": "sudo apt-get install skopeo",
    "buildah": "version 1.33 or newer; see docs/guides/container-tasks.md",
    "newuidmap": "sudo apt-get install uidmap",
    "busybox": "sudo apt-get install busybox-static",
    "slirp4netns": "sudo apt-get install slirp4netns",
    "docker-registry": "make programs",
    "debootstrap": "sudo apt-get install debootstrap",
    "strace": "sudo apt-get install strace",
    "chromium": "sudo apt-get install chromium",
    "slurmd": "sudo apt-get install slurmd slurmctld slurm-client iproute2",
    "micromamba": "it fetches the Node.js that agents need; see mamba.readthedocs.io",
}
LONGEST_FIRST = (
    "e2e/",
    "tests/workers/",
    "tests/adapter/",
    "tests/trainer/",
    "tests/vision/",
    "tests/run/",
    "tests/loops/",
    "tests/bundled/",
)


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(program): skipped where the program is missing, except in CI")
    config.addinivalue_line("markers", "gpus(count): skipped on a machine with fewer")
    config.addinivalue_line("markers", "silicon(why): skipped on simulated cards")
    config.addinivalue_line("markers", "simulation(why): skipped on real cards")
    config.addinivalue_line("markers", "quick: the share of `make e2e-gpu` that `make test` runs too")
    config.addinivalue_line("markers", "spread: its module's tests may go to different processes")
    config.addinivalue_line("markers", "patient: waits out outages for as long as a run does")
    config.addinivalue_line("markers", "slow: in `make test`, but not in `make quick`")
    config.addinivalue_line("markers", "long: only in `make test-long`")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with freezing_new_objects():
        return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a server or a module's fixtures go to one process. The longest come first, for an even end."""
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if "sglang_url" in item.fixturenames or parameters.get("kind") == "sglang":
            item.add_marker(pytest.mark.slow)
            item.add_marker(pytest.mark.xdist_group("sglang"))
        elif not item.get_closest_marker("spread"):
            item.add_marker(pytest.mark.xdist_group(item.module.__name__))
    items.sort(key=lambda item: [not item.nodeid.startswith(folder) for folder in LONGEST_FIRST])


def pytest_runtest_setup(item):
    for mark in item.iter_markers("needs"):
        if not shutil.which(mark.args[0]) and not os.environ.get("CI"):
            pytest.skip(f"{item.name} needs {mark.args[0]}: {PROGRAMS[mark.args[0]]}")


@pytest.fixture(autouse=True)
def nothing_warned_of_yet():
    """Or a test would see a warning only if no earlier one in its process had caused it."""
    warn_once.cache_clear()


@pytest.fixture(autouse=True)
def little_patience(request, monkeypatch):
    """Most tests that break a service want its failure, and not a minute's wait for it."""
    monkeypatch.setattr("harness.runtime.outages._outages", {})
    if not request.node.get_closest_marker("patient"):
        monkeypatch.setattr("harness.runtime.outages.OUTAGE_S", 1.0)
        monkeypatch.setattr("harness.rollout.backoff.PAUSES_S", ())


@pytest.fixture(scope="session")
def fork_server():
    """A job ends only a fork server that it started, so with this one running, each job skips seconds of imports."""
    running_fork_server().preload_tokenizers()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory, fork_server):
    return make_tiny_model(tmp_path_factory.mktemp("tiny-model"))


@pytest.fixture
def hook(monkeypatch):
    """Gives a function or class a dotted path."""
    module = types.ModuleType("test_hooks_module")
    monkeypatch.setitem(sys.modules, module.__name__, module)

    def register(fn):
        name = f"hook{len(vars(module))}"
        setattr(module, name, fn)
        return f"{module.__name__}.{name}"

    return register


@pytest.fixture(scope="session")
def sglang_url(tiny_model, tmp_path_factory):
    """A real SGLang server on the CPU, with the tiny model."""
    with real_server(tiny_model, tmp_path_factory.mktemp("sglang")) as url:
        yield url


@pytest.fixture
def no_warnings(caplog):
    """A fall-back, a server that had to be mended and a tensor that the proof cannot cover are all warned of."""
    yield
    ours = [record for record in caplog.get_records("call") if record.name.startswith("harness")]
    assert [record.message for record in ours if record.levelno >= logging.WARNING] == []


@pytest.fixture
def admin_key(monkeypatch):
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", ADMIN_KEY)
    return ADMIN_KEY


@pytest.fixture
def scripted(tiny_model, admin_key):
    """Settings for a quick run of the real trainer against a scripted server that answers at random."""
    with ScriptedServer(tiny_model, lambda prompt, seed: str(seed % 1000), admin_key=admin_key) as server:
        env = probe({"reward": "parity"}, taskset={"size": 12})
        yield {
            "model": tiny_model,
            "env": env,
            "engine": {"urls": [server.url]},
            "trainer": {"lr": 1e-3, **ANY_GAP},
            "steps": 3,
        }
