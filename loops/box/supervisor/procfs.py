"""Reads a box's processes from its /proc, by the ids that they have in the box."""

import os

PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
# The fields of /proc/PID/stat, counted from after the name.
_PARENT = 1
_GROUP = 2
_SESSION = 3
_START_TICK = 19
_RESIDENT_PAGES = 21


class Procfs:
    def __init__(self, proc: str) -> None:
        """`proc` is the path of the box's /proc."""
        self._proc = proc

    def pids(self) -> list[int]:
        return [int(name) for name in os.listdir(self._proc) if name.isdigit()]

    def _read(self, pid: int, name: str) -> bytes:
        """Returns nothing if it has ended."""
        try:
            with open(f"{self._proc}/{pid}/{name}", "rb", buffering=0) as file:
                return file.read(8192)
        except OSError:
            return b""

    def _stats(self) -> dict[int, list[bytes]]:
        stats = {pid: self._read(pid, "stat").rpartition(b")")[2].split() for pid in self.pids()}
        return {pid: stat for pid, stat in stats.items() if stat}

    def resident_bytes(self) -> dict[int, int]:
        """Quick, but a page counts for each process that shares it."""
        return {pid: int(stat[_RESIDENT_PAGES]) * PAGE_BYTES for pid, stat in self._stats().items()}

    def own_bytes(self, pid: int) -> int:
        """Counts its share of each page."""
        return 1024 * int(self._read(pid, "smaps_rollup").partition(b"\nPss:")[2].partition(b"kB")[0] or 0)

    def is_working(self) -> bool:
        """Says whether any thread runs, or waits for a core or a disk."""
        for pid in self.pids():
            try:
                threads = os.listdir(f"{self._proc}/{pid}/task")
            except OSError:
                return True  # It has just ended.
            for thread in threads:
                if self._read(pid, f"task/{thread}/stat").rpartition(b") ")[2][:1] in b"RD":
                    return True
        return False

    def sleeps(self) -> set[bytes]:
        """Returns the first argument of each `sleep`."""
        commands = (self._read(pid, "cmdline").split(b"\0") for pid in self.pids())
        return {words[1] for words in commands if len(words) > 1 and words[0].rpartition(b"/")[2] == b"sleep"}

    def session_of(self, head: int) -> set[int]:
        """Its session, and its descendants that have left the session."""
        stats = self._stats()
        return _with_descendants({head} | {pid for pid in stats if int(stats[pid][_SESSION]) == head}, stats)

    def started_by(self, shell: int, since_tick: int, since_pid: int) -> set[int]:
        """Since a moment, and not by one of its earlier jobs. A tick is coarse, so within one the ids decide."""
        stats = self._stats()
        ages = {pid: int(stat[_START_TICK]) - since_tick for pid, stat in stats.items()}
        new = {pid for pid, age in ages.items() if age > 1 or (age >= -1 and pid > since_pid)} - {shell}
        earlier_jobs = {int(stats[pid][_GROUP]) for pid in stats.keys() - new} - {shell}

        def is_the_shells(stat: list[bytes]) -> bool:
            is_its_orphan = int(stat[_PARENT]) == 1 and int(stat[_SESSION]) == shell
            return int(stat[_PARENT]) == shell or (is_its_orphan and int(stat[_GROUP]) not in earlier_jobs)

        return _with_descendants({pid for pid in new if is_the_shells(stats[pid])}, stats)


def _with_descendants(found: set[int], stats: dict[int, list[bytes]]) -> set[int]:
    while children := {pid for pid in stats.keys() - found if int(stats[pid][_PARENT]) in found}:
        found |= children
    return found


def pid_in_box(pid: int) -> int:
    with open(f"/proc/{pid}/status", "rb") as file:
        return int(file.read().partition(b"\nNSpid:")[2].partition(b"\n")[0].split()[-1])
