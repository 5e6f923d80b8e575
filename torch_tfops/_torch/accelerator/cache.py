"""The user's own folder of accelerators, and the start of a build into it."""

import os
import platform
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

from torch_tfops._torch.accelerator.build import FOLDER, compile_command, digest, file_name


def folder() -> Path:
    """Beside torch's own extensions, or failing that among the temporary files."""
    base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    root = os.environ.get("TORCH_EXTENSIONS_DIR") or f"{base}/torch_extensions"
    try:
        return _private_folder(root)
    except OSError as error:
        try:
            return _private_folder(tempfile.gettempdir())
        except OSError:
            raise error from None


def _private_folder(root: str) -> Path:
    if (root := os.path.expanduser(root)).startswith("~"):
        raise OSError("this user has no home folder; set TORCH_EXTENSIONS_DIR")
    # Containers that share a home folder may have different system libraries.
    name = f"torch_tfops-{os.getuid()}-{''.join(platform.libc_ver())}"
    path = Path(os.path.realpath(os.path.join(root, name)))
    for part in [*reversed(path.parents), path]:
        if not part.exists():
            part.mkdir(0o700, exist_ok=True)
        check_private(part, may_be_sticky=part != path)
    if not os.access(path, os.W_OK) and not (path / file_name()).exists():
        raise PermissionError(f"cannot write to {path}; set TORCH_EXTENSIONS_DIR")
    return path


def check_private(path: Path, may_be_sticky: bool = False) -> None:
    """Raises if another user could put code there. None can replace ours in a sticky folder."""
    found = path.lstat()
    is_shared = found.st_mode & stat.S_IWOTH or (
        found.st_mode & stat.S_IWGRP and not _is_own_group(found.st_gid)
    )
    is_sticky = may_be_sticky and found.st_mode & stat.S_ISVTX
    if found.st_uid not in (0, os.getuid()) or (is_shared and not is_sticky):
        raise PermissionError(f"another user can write to {path}")


def _is_own_group(group_id: int) -> bool:
    """Many systems give each user a group of one, and let it write to every new folder."""
    import grp  # which Windows lacks
    import pwd

    try:
        group, user = grp.getgrgid(group_id), pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return False
    return group_id != 0 and group.gr_name == user and set(group.gr_mem) <= {user}


def start_build() -> bool:
    """Returns whether this process started one. Raises OSError if none can succeed."""
    command, target = compile_command(), folder() / file_name()
    # With another compiler, or other flags, a build that failed is worth a new try.
    log = target.with_suffix(f".{digest((command, os.path.getmtime(command[0])))}.log")
    if (failed := log.with_suffix(".failed")).exists():
        raise OSError(f"its build failed; see {failed}, then run `python -m torch_tfops build`")
    if getattr(sys, "frozen", False):  # then `sys.executable` would start the program again
        raise OSError("a frozen program cannot build it")
    worker = subprocess.run(
        [sys.executable, FOLDER / "worker.py", target, log, *command],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        start_new_session=True,
        text=True,
    )
    if worker.stderr.startswith("Traceback"):
        raise OSError(f"its build did not start: {worker.stderr.splitlines()[-1]}")
    return worker.stdout.endswith("started\n")


def is_news(message: str) -> bool:
    """True only once for each user, message and torch, if there is a folder to remember it in."""
    try:
        (folder() / f"{digest((message, file_name()))}.said").touch(exist_ok=False)
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True
