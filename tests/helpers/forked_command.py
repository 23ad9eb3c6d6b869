"""Runs a script in a process that is forked after the imports, which take most of a short command's time."""

import contextlib
import multiprocessing
import multiprocessing.forkserver
import os
import pathlib
import runpy
import signal
import sys
import threading

_ROOT = pathlib.Path(__file__).resolve().parents[2]
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.helpers.command_imports"])


def prefer_packages_in(directory):
    """Makes `import` load the packages in `directory`, even those that the fork server imported from the checkout."""
    sys.path.insert(0, str(directory))
    for name in [name for name in sys.modules if (directory / name.partition(".")[0] / "__init__.py").exists()]:
        del sys.modules[name]


def run_script(arguments, environment, directory, output, preexec_fn):
    for descriptor in (1, 2):
        os.dup2(output.fileno(), descriptor)
    assert "tests.helpers.command_imports" in sys.modules, "the fork server failed to import command_imports"
    os.environ.clear()
    os.environ.update({"GLIBC_TUNABLES": ""} | environment)  # or the command would restart itself
    os.chdir(directory)
    if preexec_fn:
        preexec_fn()
    if arguments:
        sys.argv = arguments
        if (script_directory := pathlib.Path(arguments[0]).resolve().parent) != _ROOT:
            prefer_packages_in(script_directory)
        runpy.run_path(arguments[0], run_name="__main__")


class ForkedCommand:
    """The part of `subprocess.Popen` that the tests use. `stdout` includes stderr, and `preexec_fn` must pickle."""

    def __init__(self, arguments, environment, preexec_fn=None):
        # The server finds its preload in the working directory only, and ignores an ImportError.
        with contextlib.chdir(_ROOT):
            multiprocessing.forkserver.ensure_running()
        reader, writer = _CONTEXT.Pipe(duplex=False)
        with reader, writer:
            self.stdout = open(os.dup(reader.fileno()))  # noqa: SIM115
            script_arguments = arguments, environment, os.getcwd(), writer, preexec_fn
            self._process = _CONTEXT.Process(target=run_script, args=script_arguments, daemon=True)
            self._process.start()

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def send_signal(self, signal_number):
        if self.returncode is None:
            os.kill(self._process.pid, signal_number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def communicate(self, timeout):
        timer = threading.Timer(timeout, self.kill)
        timer.start()
        try:
            with self.stdout:
                output = self.stdout.read()
            self._process.join()
        finally:
            timer.cancel()
        return output, None
