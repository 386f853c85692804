"""Start `cxrd` commands by forking a process that has imported them, which saves two seconds of CPU for each start.

A kill during start-up then interrupts recovery and loading, and not Python's imports. Workers start as usual.
"""

import json
import os
import socket
import subprocess
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import psutil

_PRELOADED_MODULES = ("cxrd.cli", "cxrd.service", "cxrd.web.server", "cxrd.intake.hl7.server", "cxrd.admin.status")
_MAX_REQUEST_BYTES = 4096


class ForkedCommand:
    """A running command. `output` has the lines of its standard output and error."""

    def __init__(self, request_socket, arguments):
        output_reader, output_writer = os.pipe()
        status_reader, status_writer = os.pipe()
        socket.send_fds(request_socket, [json.dumps(arguments).encode()], [output_writer, status_writer])
        os.close(output_writer)
        os.close(status_writer)
        self.output, self._status_lines = os.fdopen(output_reader), os.fdopen(status_reader)
        self.process = None  # if it has exited already
        with suppress(psutil.NoSuchProcess):
            self.process = psutil.Process(int(self._status_lines.readline()))

    def send_signal(self, signal_number):
        with suppress(psutil.NoSuchProcess):
            if self.process:
                self.process.send_signal(signal_number)

    def wait_for_exit(self):
        """Return the exit status, which is negative after a fatal signal."""
        with self._status_lines:
            return int(self._status_lines.readline())


class ForkServer:
    """Runs under `command_prefix`. Its workers import the sitecustomize module that injects faults."""

    def __init__(self, work_directory, command_prefix):
        python_path = filter(None, [str(Path(__file__).parents[1] / "faults"), os.environ.get("PYTHONPATH")])
        environment = {
            name: value for name, value in os.environ.items() if not name.startswith(("NOTIFY_", "WATCHDOG_"))
        }
        environment |= {
            "PYTHONPATH": os.pathsep.join(python_path),
            "DEVICE_IS_BROKEN": str(work_directory / "device-is-broken"),
            "OPENBLAS_NUM_THREADS": "1",  # a fork copies only the calling thread
        }
        self._request_socket, server_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with server_socket:
            command = [*command_prefix, sys.executable, "-P", __file__]
            self._process = subprocess.Popen(command, cwd=work_directory, env=environment, stdin=server_socket)

    def start_command(self, *arguments):
        return ForkedCommand(self._request_socket, arguments)

    def close(self):
        self._request_socket.close()
        self._process.wait()


def _serve_requests():
    """Fork a monitor for each request, which forks the command and reports on it. Return only in a command."""
    with socket.socket(fileno=os.dup(sys.stdin.fileno())) as request_socket:
        while True:
            request, descriptors, _, _ = socket.recv_fds(request_socket, _MAX_REQUEST_BYTES, 2)
            if not request:
                _wait_for_monitors(0)
                sys.exit()
            if os.fork() == 0:
                break
            for descriptor in descriptors:
                os.close(descriptor)
            _wait_for_monitors(os.WNOHANG)
    output_writer, status_writer = descriptors
    if command_pid := os.fork():
        os.close(output_writer)
        os.write(status_writer, b"%d\n" % command_pid)
        os.write(status_writer, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(command_pid, 0)[1]))
        os._exit(0)
    os.dup2(output_writer, sys.stdout.fileno())
    os.dup2(output_writer, sys.stderr.fileno())
    os.close(output_writer)
    os.close(status_writer)
    return json.loads(request)


def _wait_for_monitors(wait_options):
    with suppress(ChildProcessError):
        while os.waitpid(-1, wait_options)[0]:
            pass


if __name__ == "__main__":
    cli, *_ = map(import_module, _PRELOADED_MODULES)
    sys.argv[1:] = _serve_requests()
    cli.main()
