"""The run folder and the trackers. `docs/run-folder.md` describes the format."""
