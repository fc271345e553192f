"""All that a warden is told about its box."""

STORE = "/dev/pts"
"""Where a warden mounts its box's files, for itself alone. Every host has this folder, and no box needs the host's."""
LIMIT_MET = -1
"""In place of a request's id: the text names a limit that the warden is enforcing."""


class Plan:
    command_line: list[str]
    """bubblewrap's, up to the command."""
    store: str | None
    """The folder of the box's own files. None if bubblewrap makes it."""
    seed: dict[str, bytes | None]
    """Files, and folders as None, to make in `store` first."""
    disk_bytes: int
    memory_bytes: int
    max_processes: int
    cgroups: list[str]
    has_memory_cgroup: bool
    capabilities: int
    seccomp: bytes
    shares_network: bool
    """Whether commands have the host's, until the request `isolate`."""
