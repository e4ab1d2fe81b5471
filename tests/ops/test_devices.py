"""Several devices and several processes. JAX fixes both at start-up, so each run is a script."""

import contextlib
import ipaddress
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("on_devices.py")


def run_together(*argument_lists):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(SCRIPT.parents[2])}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with contextlib.ExitStack() as stack:
        processes = []
        for arguments in argument_lists:
            command = [sys.executable, SCRIPT, *arguments]
            processes.append(subprocess.Popen(command, env=environment, **options))
            stack.callback(processes[-1].kill)
        for process in processes:
            output = process.communicate(timeout=300)[0]
            assert process.returncode == 0 and "agreed" in output, output


def host_name_is_loopback():
    try:
        found = socket.getaddrinfo(socket.gethostname(), None)
    except OSError:
        return False
    return all(ipaddress.ip_address(entry[4][0]).is_loopback for entry in found)


@pytest.mark.slow
def test_virtual_devices():
    run_together([])


@pytest.mark.slow
def test_two_processes():
    if not host_name_is_loopback():
        pytest.skip("CPU collectives listen on the host's name, which is not loopback here")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    run_together([port, "0"], [port, "1"])
