"""`python worker.py TARGET LOG COMMAND...` compiles in the background, unless another process does.

It imports no torch, and returns at once. The system frees its lock however it ends, so a build that
was killed stops no later one. If the compiler fails, the log is renamed to `*.failed`.
"""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import filelock

_KILLED = "The compiler was killed.\n"
_MOST_KILLS = 3  # more suggest that the machine is short of memory


def _detach() -> None:
    """Ends the starter's wait for our output, and gives way to its program."""
    print("started", flush=True)
    for stream in sys.stdout, sys.stderr:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    os.nice(5)
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def _compile(target: Path, log: Path, command: list[str]) -> None:
    # The compiler of a worker that was killed may still be writing to that worker's folder.
    for old in target.parent.glob(f"{target.stem}.*.partial"):
        shutil.rmtree(old, ignore_errors=True)
    scratch = target.with_suffix(f".{os.getpid()}.partial")
    scratch.mkdir()
    done = subprocess.run(
        [*command, "-o", scratch / "built"],
        env=os.environ | {"TMPDIR": str(scratch), "LC_ALL": "C"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if done.returncode == 0:
        (scratch / "built").chmod(0o755)
        (scratch / "built").replace(target)
    else:
        is_killed = done.returncode < 0 or re.search("(Killed|Terminated) signal", done.stdout)
        with log.open("a") as file:
            file.write(done.stdout + (_KILLED if is_killed else ""))
        if not is_killed or log.read_text().count(_KILLED) >= _MOST_KILLS:
            log.replace(log.with_suffix(".failed"))
    shutil.rmtree(scratch)


def _main(target: Path, log: Path, command: list[str]) -> None:
    with contextlib.suppress(filelock.Timeout), filelock.FileLock(f"{target}.lock", timeout=0):
        if not target.exists() and not log.with_suffix(".failed").exists():
            _detach()
            try:
                _compile(target, log, command)
            except OSError as error:
                log.with_suffix(".failed").write_text(f"{error}\n")


if __name__ == "__main__" and os.fork() == 0:  # so that the program is left with no child
    _main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
