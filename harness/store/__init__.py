"""The run folder and the trackers. `docs/reference/run-folder.md` describes the format."""
