"""A process's memory, as Linux reports it."""

from pathlib import Path


def status_mib(process: int | str, *names: str) -> float:
    """The sum of those lines of a process's status. A process that has just ended has none."""
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{process}/status").read_text().splitlines())
    return sum(int(fields[name].split()[0]) for name in names if name in fields) / 1024


def unbacked_mib(process: int | str) -> float:
    """The memory that no file backs, and that the system therefore cannot take back."""
    return status_mib(process, "RssAnon", "RssShmem", "VmSwap")
