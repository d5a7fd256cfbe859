"""Giving a new file the permissions of the one that it replaces."""

import contextlib
import os
import shutil
import stat
from pathlib import Path


def copy_permissions(old: Path, new: Path) -> None:
    """The mode and any access list, and the owner and the group as far as this process may set them."""
    before, written = old.stat(), new.stat()
    for owner in (before.st_uid, -1) if hasattr(os, "chown") else ():
        with contextlib.suppress(OSError):
            os.chown(new, owner, before.st_gid)
    shutil.copystat(old, new)
    os.utime(new, ns=(written.st_atime_ns, written.st_mtime_ns))
    if new.stat().st_gid != before.st_gid:  # what the old group was allowed must not pass to another
        new.chmod(stat.S_IMODE(before.st_mode) & ~stat.S_IRWXG)
