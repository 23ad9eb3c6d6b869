"""The benchmark harness's suspendable processes."""

import sys

import psutil
import pytest

from benchmarks import processes
from benchmarks.processes import Command, Step

ENDLESS_LOOP = """
import itertools, time
for step in itertools.count(1):
    time.sleep(0.002)
    print(f"INFO: global step {step}: loss = 1", flush=True)
"""


def create_command(script, **fields):
    return Command([sys.executable, "-S", "-c", script], **fields)


def test_process_and_its_clock_stop_between_turns():
    command = create_command(ENDLESS_LOOP, turn_seconds=0.01)
    with processes.open_processes(command, command) as (first, second):
        first.run_until_step(2)
        seconds = first.seconds
        second.run_until_step(10)
        children = [child for child in psutil.Process().children() if ENDLESS_LOOP in child.cmdline()]
        assert [child.status() for child in children] == [psutil.STATUS_STOPPED] * 2
        assert first.seconds == seconds >= first.steps[-1].seconds
        assert first.read_peak_memory_mb() > 0
        assert [step.number for step in second.steps[:10]] == list(range(1, 11))
    assert not any(child.is_running() for child in children)


def test_output_is_complete_and_a_split_line_is_one_step():
    script = "import os, time; os.write(1, b'global step 1'); time.sleep(0.03); print('2'); print('x' * 300_000)"
    (process,) = processes.run_to_completion(create_command(script, turn_seconds=0.01))
    assert [step.number for step in process.steps] == [12]
    assert process.output == f"global step 12\n{'x' * 300_000}\n"


@pytest.mark.parametrize(("status", "expects_failure"), [(3, False), (0, True)])
def test_unexpected_exit_status_raises(status, expects_failure):
    command = create_command(f"print('the cause'); raise SystemExit({status})", expects_failure=expects_failure)
    with pytest.raises(RuntimeError, match=f"exited with status {status}:\nthe cause"):
        processes.run_to_completion(command)


def test_exit_before_the_first_step_raises():
    with pytest.raises(RuntimeError, match="exited after 0 logged steps"):
        processes.measure_first_step(create_command("pass"))


class SimulatedProcess(processes.Process):
    """Starts up for 10 seconds and then takes `step_seconds` for each step, on a simulated clock."""

    def __init__(self, step_seconds):
        super().__init__(Command([], turn_seconds=1))
        self.step_seconds = step_seconds

    def run_turn(self, step_count=float("inf")):
        self.seconds = min(self.seconds + 1, 10 + step_count * self.step_seconds)
        numbers = range(1, int((self.seconds - 10) / self.step_seconds) + 1)
        self.steps = [Step(number, 10 + number * self.step_seconds) for number in numbers]


def test_step_rates_exclude_start_up_and_count_steps_that_span_turns():
    rates = processes.measure_step_rates([SimulatedProcess(0.375), SimulatedProcess(5.5)], 3, min_turn_count=2)
    assert rates == [pytest.approx([1 / 0.375] * 3), pytest.approx([1 / 5.5] * 3)]
