import threading

from repo_repair import selection


def test_a_reader_that_stops_early_waits_for_no_validation(monkeypatch):
    entered, released, ended = threading.Event(), threading.Event(), threading.Event()

    class Project:
        def broken_by(self, bug):
            if bug == "slow":
                entered.set()
                released.wait(10)
                ended.set()
            return ["a test"]

    monkeypatch.setattr(selection, "candidates", lambda *_: ["quick", "slow"])
    reader = selection.breakages([Project()], "all", 0)
    assert next(reader).bug == "quick" and entered.wait(10)
    reader.close()
    assert not ended.is_set()
    released.set()
