"""Subprocesses that run in turns, each timed by a clock that stops while it is suspended.

A suspended process does no work on any thread, so its prefetch buffers do not fill, and a step that spans several turns
is charged exactly the time that it ran. A turn can therefore be much shorter than a step.
"""

import contextlib
import dataclasses
import itertools
import math
import os
import pathlib
import re
import select
import shlex
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

ROOT = pathlib.Path(__file__).resolve().parent.parent
_TIMEOUT_SECONDS = 3600
_STEP_PATTERN = re.compile(rb"global step (\d+)")  # slim's log line, which the peers print too
_WARM_UP_STEPS = 2


@dataclasses.dataclass(frozen=True)
class Command:
    """A program to run from the project's root. With the default `turn_seconds`, it is never suspended."""

    arguments: Sequence[str]
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)
    turn_seconds: float = math.inf
    expects_failure: bool = False

    def with_turns(self, turn_seconds: float) -> "Command":
        return dataclasses.replace(self, turn_seconds=turn_seconds)


class Step(NamedTuple):
    number: int
    seconds: float  # on the process's clock, when it logged the step


class Process:
    """A `Command` that starts with its first turn. `seconds` is the sum of its turns."""

    def __init__(self, command: Command) -> None:
        self.command, self.seconds, self.has_exited = command, 0.0, False
        self.steps: list[Step] = []
        self._lines: list[bytes] = [b""]  # the last one is incomplete
        self._popen: subprocess.Popen[bytes] | None = None

    @property
    def output(self) -> str:
        """Standard output and standard error so far."""
        return b"\n".join(self._lines).decode(errors="replace")

    def run_turn(self, step_count: float = math.inf) -> None:
        """Runs for `command.turn_seconds`, or until the process exits or has logged `step_count` steps in all.

        Raises:
            RuntimeError: If the process exceeds the timeout, or its exit status contradicts `expects_failure`.
        """
        origin = time.monotonic() - self.seconds
        deadline = origin + min(self.seconds + self.command.turn_seconds, _TIMEOUT_SECONDS)
        popen = self._popen or self._start_process()
        os.killpg(popen.pid, signal.SIGCONT)
        while not self.has_exited and len(self.steps) < step_count and (timeout := deadline - time.monotonic()) > 0:
            ready, _, _ = select.select([self._output_descriptor, self._exit_descriptor], [], [], timeout)
            self._read_output(time.monotonic() - origin)
            self.has_exited = self._exit_descriptor in ready
        if not self.has_exited:
            os.killpg(popen.pid, signal.SIGSTOP)
            os.waitid(os.P_PID, popen.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        self.seconds = time.monotonic() - origin
        if self.has_exited and bool(popen.wait()) != self.command.expects_failure:
            raise self.create_error(f"exited with status {popen.returncode}")
        if self.seconds >= _TIMEOUT_SECONDS:
            raise self.create_error(f"exceeded the timeout of {_TIMEOUT_SECONDS} s")

    def run_until_step(self, step_count: int) -> None:
        """Runs until the process has logged `step_count` steps in all. Raises RuntimeError if it exits before."""
        while len(self.steps) < step_count:
            if self.has_exited:
                raise self.create_error(f"exited after {len(self.steps)} logged steps, expected {step_count}")
            self.run_turn(step_count)

    def read_peak_memory_mb(self) -> int:
        """Returns the peak resident memory of the process, which must be suspended."""
        assert self._popen
        status = pathlib.Path(f"/proc/{self._popen.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) >> 10

    def create_error(self, message: str) -> RuntimeError:
        return RuntimeError(f"{shlex.join(self.command.arguments)} {message}:\n{self.output[-3000:]}")

    def close(self) -> None:
        """Kills the process and its descendants."""
        if self._popen:
            with self._popen, contextlib.suppress(ProcessLookupError):
                os.killpg(self._popen.pid, signal.SIGKILL)
            os.close(self._exit_descriptor)

    def _start_process(self) -> subprocess.Popen[bytes]:
        environment = os.environ | dict(self.command.environment)
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # it would add compilation to every import
        environment.pop("PYTHONUNBUFFERED", None)  # with it, Python drops the rest of a write that SIGSTOP interrupts
        self._popen = subprocess.Popen(
            self.command.arguments,
            cwd=ROOT,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
        assert self._popen.stdout
        self._output_descriptor, self._exit_descriptor = self._popen.stdout.fileno(), os.pidfd_open(self._popen.pid)
        os.set_blocking(self._output_descriptor, False)
        return self._popen

    def _read_output(self, seconds: float) -> None:
        with contextlib.suppress(BlockingIOError):
            while data := os.read(self._output_descriptor, 1 << 16):
                lines = (self._lines.pop() + data).split(b"\n")
                self._lines += lines
                self.steps += [Step(int(match[1]), seconds) for match in map(_STEP_PATTERN.search, lines[:-1]) if match]


@contextlib.contextmanager
def open_processes(*commands: Command) -> Iterator[list[Process]]:
    """Yields a `Process` for each command, and closes them all on exit."""
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(contextlib.closing(Process(command))) for command in commands]


def run_to_completion(*commands: Command) -> list[Process]:
    """Runs `commands` in turns until all have exited."""
    with open_processes(*commands) as processes:
        while remaining := [process for process in processes if not process.has_exited]:
            for process in remaining:
                process.run_turn()
    return processes


def warm_up_together(processes: Sequence[Process], step_count: int, timeout: float) -> list[Process]:
    """Runs `processes` at the same time, and returns those that logged `step_count` steps within `timeout` seconds."""

    def warm_up(process: Process) -> bool:
        with contextlib.suppress(RuntimeError):  # it exited, and its output has the reason
            while len(process.steps) < step_count and process.seconds < timeout and not process.has_exited:
                process.run_turn(step_count)
        return len(process.steps) >= step_count

    with ThreadPoolExecutor(len(processes)) as pool:
        return list(itertools.compress(processes, list(pool.map(warm_up, processes))))


def measure_first_step(command: Command) -> float:
    """Returns the seconds from the start of `command` to its first logged step, and then kills it."""
    with open_processes(command) as (process,):
        process.run_until_step(1)
        return process.steps[0].seconds


def measure_step_rates(processes: Sequence[Process], repeat_count: int, min_turn_count: int) -> list[list[float]]:
    """Returns `repeat_count` values of steps per second for each process. The processes must not exit.

    Each process first runs to the end of a step, past its warm-up. In a repeat, all take the same number of turns: at
    least `min_turn_count`, and until each has logged a step. A value spans from one logged step to another.
    """
    for process in processes:
        process.run_until_step(max(_WARM_UP_STEPS, len(process.steps) + 1))
    rates: list[list[float]] = [[] for _ in processes]
    for _ in range(repeat_count):
        first_steps, turn_count = {process: process.steps[-1] for process in processes}, 0
        while turn_count < min_turn_count or any(process.steps[-1] == step for process, step in first_steps.items()):
            turn_count += 1
            for process in processes:
                process.run_turn()
                if process.has_exited:
                    raise process.create_error("exited during the measurement")
        for values, (process, first) in zip(rates, first_steps.items(), strict=True):
            values.append((process.steps[-1].number - first.number) / (process.steps[-1].seconds - first.seconds))
    return rates
