"""Run programs against their tests, each in a bubblewrap sandbox of its own. There is no other way to run one."""

import marshal
import os
import platform
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from maxent_grpo.errors import RunError, UserError
from maxent_grpo.sandbox.inside import judge, limits
from maxent_grpo.sandbox.suites import Assertions, Suite, package_folders

_SCRATCH_BYTES = 64 * 2**20
_MOST_WORKERS = 16
_LEAST_MEMORY_MB = 64
# What the sandbox may take beyond its programs' own time, on a machine that is very busy.
_SPARE_SECONDS = 60
_ENVIRONMENT = {
    "HOME": "/tmp",
    "PYTHONPATH": "/harness",
    "PYTHONUTF8": "1",
    "PYTHONHASHSEED": "0",  # the order of a set of texts, and so a grade, is the same every time
    # Each further thread or arena would take address space, which is what the memory limit counts.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",
}
_REMEDY = (
    "Programs are never run without it. Install bubblewrap 0.7 or newer (`apt install bubblewrap`, or `conda install "
    "-c conda-forge bubblewrap`). It needs Linux with user namespaces, which a container may have to be allowed: "
    "see docs/code.md."
)


@dataclass(frozen=True)
class Limits:
    """What one program may use: seconds of processor time, and megabytes of address space."""

    timeout: float = 5.0
    memory_mb: int = 1024

    def __post_init__(self) -> None:
        if not isinstance(self.timeout, int | float) or not 0 < self.timeout < float("inf"):
            raise UserError(f"timeout must be a number of seconds above 0, not {self.timeout!r}.")
        if not isinstance(self.memory_mb, int | float) or not self.memory_mb >= _LEAST_MEMORY_MB:
            raise UserError(f"memory_mb must be a number of at least {_LEAST_MEMORY_MB}, not {self.memory_mb!r}.")


@dataclass(frozen=True)
class Outcome:
    """The share of its tests that a program passed. Those after a time-out count as failed."""

    share: float
    timed_out: bool


class _Fault(RunError):
    """The sandbox failed, which says nothing about the program."""


def require_sandbox() -> None:
    """Raise `UserError`, with the remedy, unless a right program passes its test in the sandbox."""
    if sys.platform != "linux" or platform.machine() not in limits.MACHINES:
        raise UserError(f"Code rewards need a sandbox, which runs on Linux on {' or '.join(limits.MACHINES)} only.")
    _try_sandbox(_command())


def run_programs(jobs: Iterable[tuple[str, Suite]], allowed: Limits, workers: int | None) -> list[Outcome]:
    """The outcome of each program on its tests. Equal jobs run once, and `workers` run at a time."""
    require_sandbox()
    command, listed = _command(), list(jobs)
    distinct = list(dict.fromkeys(listed))
    payloads = {suite: suite.payload() for suite in {suite for _, suite in distinct}}

    def run(job: tuple[str, Suite]) -> Outcome:
        try:
            return _run(command, *job, payloads[job[1]], allowed)
        except _Fault:  # as when a scheduler signals every process of the job
            return _run(command, *job, payloads[job[1]], allowed)

    with ThreadPoolExecutor(workers or _default_workers()) as pool:
        outcomes = dict(zip(distinct, pool.map(run, distinct), strict=True))
    return [outcomes[job] for job in listed]


def _default_workers() -> int:
    cores = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(1, min(cores, _MOST_WORKERS))


@cache
def _try_sandbox(command: tuple[str, ...]) -> None:
    suite = Assertions(("assert double(2) == 4",))
    try:
        outcome = _run(command, "def double(x): return 2 * x", suite, suite.payload(), Limits())
    except _Fault as fault:
        raise UserError(f"Code rewards need a sandbox. {fault} {_REMEDY}") from None
    if outcome.share < 1:
        raise UserError(f"Code rewards need a sandbox, but a right program fails in this one. {_REMEDY}")


def _command() -> tuple[str, ...]:
    """A root that holds Python and its libraries, read-only, and a small /tmp in memory. It has no /proc or devices."""
    bwrap = shutil.which("bwrap") or shutil.which("bwrap", path=Path(sys.prefix, "bin"))
    if bwrap is None:
        raise UserError(f"Code rewards need a sandbox, but `bwrap` is not on the PATH. {_REMEDY}")
    python = str(Path(getattr(sys, "_base_executable", sys.executable)).resolve())
    libraries = ["/lib", "/lib64", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache"]
    own_libraries = [str(Path(python).parent.parent / name) for name in ("lib", "lib64")]
    command = [bwrap, "--unshare-all", "--cap-drop", "ALL", "--as-pid-1", "--die-with-parent", "--new-session"]
    command += ["--hostname", "sandbox", "--size", str(_SCRATCH_BYTES), "--tmpfs", "/tmp", "--chdir", "/tmp"]
    for path in dict.fromkeys([*libraries, *own_libraries, python, *package_folders()]):
        command += ["--ro-bind-try", path, path]
    command += ["--setenv", "LD_LIBRARY_PATH", ":".join(own_libraries)]  # some builds of Python do not start without it
    command += ["--ro-bind", str(Path(judge.__file__).parent), "/harness/inside"]
    for name, file in (("null", "/tmp/.null"), ("stdin", judge.STDIN_FILE), ("stdout", judge.STDOUT_FILE)):
        command += ["--symlink", file, f"/dev/{name}"]
    command += ["--remount-ro", "/", python, "-S", "-P", "-B", "-c", "from inside.judge import main; main()"]
    return tuple(command)


def _run(command: tuple[str, ...], program: str, suite: Suite, payload: Any, allowed: Limits) -> Outcome:
    job = {
        "kind": suite.kind,
        "program": program,
        "seconds": allowed.timeout,
        "memory_bytes": int(allowed.memory_mb * 2**20),
        "packages": package_folders(),
    }
    message = b"".join(len(data).to_bytes(8) + data for data in map(marshal.dumps, (job, payload)))
    starts = 1 if isinstance(suite, Assertions) else len(suite.cases)
    try:
        ended = subprocess.run(
            command,
            input=message,
            capture_output=True,
            env=_ENVIRONMENT,
            timeout=starts * judge.WALL_CLOCK_FACTOR * allowed.timeout + _SPARE_SECONDS,
            start_new_session=True,  # Ctrl-C lets the trainer finish its step, which needs these grades
            check=False,
        )
    except subprocess.TimeoutExpired as expired:
        if judge.STARTED.encode() in (expired.stdout or b""):  # the tests are stuck on what the program returned
            return Outcome(0.0, timed_out=True)
        raise _Fault("The sandbox did not start in time.") from None
    except OSError as error:
        raise _Fault(f"The sandbox could not be started: {error}.") from None
    lines = ended.stdout.decode().splitlines()
    # A program can crash the tests' process with what it returns, but it cannot kill that process or bubblewrap.
    if judge.STARTED not in lines or ended.returncode < 0 or ended.returncode == 128 + signal.SIGKILL:
        cause = ended.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"exit status {ended.returncode}"
        raise _Fault(f"The sandbox failed: {cause.rstrip('.')}.")
    verdicts = [line for line in lines if line != judge.STARTED]
    passed = sum(verdict == wanted for verdict, wanted in zip(verdicts, suite.passing_verdicts(), strict=False))
    return Outcome(passed / len(suite.cases), timed_out=judge.TIMED_OUT in verdicts)
