"""The harness describes a box to its supervisor with this."""

STORE = "/dev/pts"
"""A supervisor mounts its box's files here, for itself alone. Every host has it, and no box needs the host's."""
ROOT = f"{STORE}/root"
SHOWN = f"{STORE}/shown"
LIMIT_MET = -1
"""In place of a request's id: the text names a limit that the supervisor is enforcing."""


class BoxSpec:
    bubblewrap: str
    arguments: list[str]
    """bubblewrap's, for all but the root and the command."""
    owner_namespace: str | None
    id_maps: tuple[str, str]
    has_several_ids: bool
    plain_user: tuple[int, int] | None
    """The ids that commands have in a box without a root."""
    scratch: str | None
    """The folder of the box's own files. With none, they are in memory."""
    layers: list[str]
    """The image's folders, from the top. With none, the box has the host's /usr."""
    overlays_usr: bool
    shown: list[str]
    """The host's paths that `arguments` name as SHOWN/0, SHOWN/1 and so on."""
    shown_layers: list[str]
    """Those of them that already belong to the box's users."""
    seed: dict[str, int | str | bytes]
    """What to make in STORE first: folders as their modes, links as their targets, and files."""
    furnishing: dict[str, int | bytes]
    """What to make inside the box, where an image's links lead nowhere else. A folder that exists is left alone."""
    disk_bytes: int
    memory_bytes: int
    max_processes: int
    cgroups: list[str]
    limits_data: bool
    """Whether each process has a hard limit of `memory_bytes`, which counts memory that it never touches too."""
    capabilities: int
    allows_setuid: bool
    seccomp: bytes
    shares_network: bool
    """Whether commands have the host's, until the request `isolate`."""
