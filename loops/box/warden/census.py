"""A box's processes, by the ids that they have in it."""

import os

PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


class Census:
    def __init__(self, proc: str) -> None:
        """`proc` is the path of the box's /proc."""
        self._proc = proc

    def pids(self) -> list[int]:
        return [int(name) for name in os.listdir(self._proc) if name.isdigit()]

    def _read(self, pid: int, name: str) -> bytes:
        """Empty if it has ended."""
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
        return {pid: int(stat[21]) * PAGE_BYTES for pid, stat in self._stats().items()}

    def own_bytes(self, pid: int) -> int:
        """Its share of each page."""
        return 1024 * int(self._read(pid, "smaps_rollup").partition(b"\nPss:")[2].partition(b"kB")[0] or 0)

    def family(self, head: int, spared: set[int], *, with_session: bool) -> set[int]:
        """`head` and its descendants, but not those of the `spared`."""
        stats = self._stats()
        found = {head}
        size = 0
        while size < len(found):
            size = len(found)
            for pid, stat in stats.items():
                if pid not in spared and (int(stat[1]) in found or (with_session and int(stat[3]) in found)):
                    found.add(pid)
        return found


def pid_in_box(pid: int) -> int:
    with open(f"/proc/{pid}/status", "rb") as file:
        return int(file.read().partition(b"\nNSpid:")[2].partition(b"\n")[0].split()[-1])
