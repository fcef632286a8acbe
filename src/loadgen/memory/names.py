"""Region names that carry their owner, so that a run can tell a dead run's regions from everyone else's."""

import hashlib
import os
import re
import secrets
import socket
from contextlib import suppress
from functools import cache
from pathlib import Path

_NAME = re.compile(r"loadgen-([0-9a-f]{12})-([0-9]{1,9})-[0-9a-f]{8}-[a-z]+")


@cache
def _host() -> str:
    """The same for two processes only if a process id means the same to both."""
    parts = [socket.gethostname()]
    with suppress(OSError):
        parts += [Path("/proc/sys/kernel/random/boot_id").read_text(), str(Path("/proc/self/ns/pid").readlink())]
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:12]


def new_name(purpose: str) -> str:
    return f"loadgen-{_host()}-{os.getpid()}-{secrets.token_hex(4)}-{purpose}"


def is_orphan(name: str) -> bool:
    """Whether it is ours, and its owner is known to be dead."""
    match = _NAME.fullmatch(name)
    if match is None or match[1] != _host():
        return False
    try:
        os.kill(int(match[2]), 0)
        return Path(f"/proc/{match[2]}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except ProcessLookupError:
        return True
    except OSError:
        return False
