"""Models by their hub names. The hub is a cache folder, or a stand-in on loopback."""

import hashlib
import json
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from harness.models.files import name_and_revision
from tests.helpers.published import KEPT, STALE, files_in, make_published
from tests.helpers.support import HARNESS, make_tiny_model, metrics, probe, weights, write_recipe

COMMIT = "c" * 40


def train(folder, settings, **variables):
    settings |= {"env": probe({"reward": "parity"}), "steps": 1, "sampling": {"max_tokens": 4}, "device": "cpu"}
    command = [*HARNESS, "train", write_recipe(folder, settings), "--output-dir", folder / "run"]
    env = os.environ | {"HF_HOME": str(folder), "HF_HUB_CACHE": str(folder / "hub")} | variables
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)


@pytest.mark.long
@pytest.mark.parametrize("engine", ["embedded", "sglang"])
def test_a_revision_is_the_one_that_is_served_and_trained(tmp_path, engine):
    repository = tmp_path / "hub/models--org--tiny"
    (repository / "refs").mkdir(parents=True)
    for seed, (revision, commit) in enumerate({"main": "a" * 40, "v2": COMMIT}.items()):
        make_tiny_model(repository / "snapshots" / commit, seed=seed)
        (repository / "refs" / revision).write_text(commit)
    done = train(tmp_path, {"model": "org/tiny@v2", "engine": {"type": engine}}, HF_HUB_OFFLINE="1")
    assert done.returncode == 0, done.stderr
    assert metrics(tmp_path / "run")[0]["train/logprob_gap"] < 1e-4
    trained, named = weights(tmp_path / "run/checkpoints/step-1"), weights(repository / "snapshots" / COMMIT)
    assert (trained["lm_head.weight"] - named["lm_head.weight"]).abs().max() < 1e-4


def test_a_folder_may_have_an_at_sign_in_its_name(tmp_path):
    (tmp_path / "tiny@home").mkdir()
    assert name_and_revision(str(tmp_path / "tiny@home")) == (str(tmp_path / "tiny@home"), None)


class GatedHub(BaseHTTPRequestHandler):
    """As the hub does, it lists a gated model's files, and refuses each of them."""

    def do_GET(self):
        listed = [{"type": "file", "path": "config.json", "size": 2, "oid": "b" * 40}]
        described = {"id": "org/gated", "sha": COMMIT, "siblings": [{"rfilename": "config.json"}]}
        body = json.dumps(listed if "/tree/" in self.path else described).encode()
        is_listing = self.path.startswith("/api/")
        self.send_response(200 if is_listing else 401)
        self.send_header("X-Error-Code", "" if is_listing else "GatedRepo")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


def test_a_gated_model_says_to_log_in(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), GatedHub) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{hub.server_port}"
        done = train(tmp_path, {"model": "org/gated"}, HF_ENDPOINT=address, HF_HUB_OFFLINE="0", no_proxy="127.0.0.1")
        hub.shutdown()
    assert done.returncode == 2 and "'org/gated' is gated" in done.stderr and "hf auth login" in done.stderr


@pytest.mark.long
def test_a_checkpoint_has_the_hubs_other_files_and_no_stale_weights_are_fetched(tmp_path):
    files = files_in(make_published(tmp_path / "published"))
    fetched = set()

    class Hub(GatedHub):
        def do_GET(self):
            name = self.path.split("/", 5)[-1] if "/resolve/" in self.path else None
            listed = [{"type": "file", "path": each, "size": len(files[each]), "oid": "b" * 40} for each in files]
            described = {"id": "org/tiny", "sha": COMMIT, "siblings": [{"rfilename": each} for each in files]}
            body = files.get(name, b"") if name else json.dumps(listed if "/tree/" in self.path else described).encode()
            fetched.add(name if self.command == "GET" else None)
            self.send_response(404 if name and name not in files else 200)
            self.send_header("X-Error-Code", "EntryNotFound" if name and name not in files else "")
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{hub.server_port}"
        done = train(tmp_path, {"model": "org/tiny"}, HF_ENDPOINT=address, HF_HUB_OFFLINE="0", no_proxy="127.0.0.1")
        hub.shutdown()
    assert done.returncode == 0 and "checkpoints will" not in done.stderr, done.stderr
    saved = files_in(tmp_path / "run/checkpoints/step-1")
    assert {name for name in saved if not name.startswith(("trainer/", "run_"))} == files.keys() - set(STALE)
    assert all(saved[name] == files[name] for name in KEPT)
    assert not [name for name in fetched.intersection(STALE) if not name.endswith(".json")]
