"""The sandbox's first process. It starts the program under its limits, runs the tests on it, and reports.

As process 1 it takes no signal from the program, and the kernel ends the program when it exits. It reads two
marshalled values from standard input, the job and then the tests, and writes a line for each test to standard output.
"""

from __future__ import annotations

import _thread
import builtins
import marshal
import os
import signal
import sys
import types

from . import assertions, limits
from .remote import Peer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

STARTED, PASSED, FAILED, PRINTED, TIMED_OUT = "started", "passed", "failed", "printed", "timed-out"
# The limit is on processor time, so that a busy machine changes no grade. The wall clock is for programs that sleep.
WALL_CLOCK_FACTOR = 3
STDIN_FILE, STDOUT_FILE = "/tmp/.stdin", "/tmp/.stdout"
_TICK_SECONDS = 0.05


def digest(output: bytes) -> str:
    """What is compared of a program's output: its lines, without the white space around them."""
    from hashlib import sha256

    return sha256(b"\n".join(line.strip() for line in output.strip().splitlines())).hexdigest()


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    job = _read_value()
    sys.path += job["packages"]
    vars(builtins).update(exit=sys.exit, quit=sys.exit)  # `site` would add these, but it also runs .pth files
    limits.limit_sandbox(job["memory_bytes"])
    judge = _Judge(job["program"], job["seconds"])
    if job["kind"] == "assertions":
        judge.run_assertions()
    else:
        judge.run_on_inputs()
    os._exit(0)


def _read_value() -> Any:
    """Unbuffered, so that a program forked after this holds nothing of what follows."""

    def read(count: int) -> bytes:
        data = bytearray()
        while len(data) < count and (piece := os.read(0, count - len(data))):
            data += piece
        return bytes(data)

    return marshal.loads(read(int.from_bytes(read(8))))


class _Judge:
    def __init__(self, program: str, seconds: float) -> None:
        self._program, self._seconds = program, seconds
        self._cpu_seconds = int(-(-seconds // 1))
        self._verdicts = os.dup(1)
        self._stdin, self._stdout = (os.open(path, os.O_RDWR | os.O_CREAT) for path in (STDIN_FILE, STDOUT_FILE))
        os.dup2(os.open("/dev/null", os.O_WRONLY | os.O_CREAT), 1)
        self._child = self._ticks = self._probes = 0

    def run_assertions(self) -> None:
        (from_tests, to_program), (from_program, to_tests) = os.pipe(), os.pipe()
        self._start(lambda: _serve_tests(self._program, from_tests, to_tests), keep=(from_tests, to_tests))
        os.close(from_tests)
        os.close(to_tests)
        tests = _read_value()
        peer = Peer(os.fdopen(from_program, "rb"), os.fdopen(to_program, "wb"), self._program_lost, guarded=True)
        namespace = assertions.namespace(peer, tests["modules"], tests["overridden"])
        if not assertions.passes(tests["setup"], [], namespace):
            return
        for code, uncalled in tests["cases"]:
            passed = assertions.passes(code, uncalled, namespace)
            self._check_threads()
            self._report(PASSED if passed else FAILED)

    def run_on_inputs(self) -> None:
        for text in _read_value():
            for file, content in ((self._stdin, text), (self._stdout, b"")):
                os.ftruncate(file, 0)
                os.pwrite(file, content, 0)
                os.lseek(file, 0, os.SEEK_SET)
            self._start(lambda: _run(self._program, "__main__"))
            status = self._wait()
            self._check_threads()
            self._report(FAILED if status else f"{PRINTED} {digest(os.pread(self._stdout, limits.FILE_BYTES, 0))}")

    def _start(self, run: Callable[[], object], keep: tuple[int, ...] = ()) -> None:
        self._child, self._ticks, self._probes = os.fork(), 0, 0
        if not self._child:
            limits.limit_program(self._cpu_seconds)
            self._report(STARTED)
            for file, standard in ((1, 2), (self._stdin, 0), (self._stdout, 1)):
                os.dup2(file, standard)
            for file in set(range(3, 64)) - set(keep):
                os.closerange(file, file + 1)
            run()
            sys.exit()
        signal.signal(signal.SIGALRM, self._tick)
        signal.setitimer(signal.ITIMER_REAL, _TICK_SECONDS, _TICK_SECONDS)

    def _tick(self, *_: object) -> None:
        """Ticks are counted, not the clock read, so that time in which the job was suspended is not held against it."""
        self._ticks += 1
        if self._ticks * _TICK_SECONDS > WALL_CLOCK_FACTOR * self._seconds:
            self._end(TIMED_OUT)
        self._check_threads()

    def _check_threads(self) -> None:
        """The sandbox numbers its threads in order, so the number of a new one tells how many have been started."""
        numbers: list[int] = []
        done = _thread.allocate_lock()
        done.acquire()

        def probe() -> None:
            numbers.append(_thread.get_native_id())
            done.release()

        _thread.start_new_thread(probe, ())
        done.acquire()
        self._probes += 1
        if numbers[0] - self._child - self._probes > limits.THREADS:
            self._end(FAILED)

    def _wait(self) -> int:
        _, status, usage = os.wait4(self._child, 0)
        signal.setitimer(signal.ITIMER_REAL, 0)
        if os.waitstatus_to_exitcode(status) == -signal.SIGXCPU or usage.ru_utime + usage.ru_stime > self._cpu_seconds:
            self._end(TIMED_OUT)
        return status

    def _program_lost(self) -> NoReturn:
        """This exits and does not raise, because a test may catch whatever the program raises."""
        os.kill(self._child, signal.SIGKILL)
        self._wait()
        self._end(FAILED)

    def _report(self, line: str) -> None:
        os.write(self._verdicts, f"{line}\n".encode())

    def _end(self, verdict: str) -> NoReturn:
        self._report(verdict)
        os._exit(0)


def _run(program: str, name: str) -> types.ModuleType:
    module = sys.modules[name] = types.ModuleType(name)
    exec(compile(program, "solution.py", "exec", dont_inherit=True), vars(module))
    return module


def _serve_tests(program: str, reader: int, writer: int) -> NoReturn:
    """In the program's process: run it as a module, then do what the tests ask of it until the sandbox ends."""
    try:
        peer = Peer(os.fdopen(reader, "rb"), os.fdopen(writer, "wb"), lambda: os._exit(1), guarded=False)
        module = peer.lent[assertions.PROGRAM_HANDLE] = _run(program, "solution")
        vars(module).setdefault("__all__", [name for name in vars(module) if not name.startswith("_")])
        while True:
            peer.serve(*peer.receive()[1:])
    finally:
        os._exit(1)
