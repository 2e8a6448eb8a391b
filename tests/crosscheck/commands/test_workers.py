"""Local processes and a real Dask cluster give the serial run's records."""

import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from distributed import Client

from crosscheck.commands import workers
from crosscheck.commands.records import Records
from tests.crosscheck.cli.test_cli import DIGITS, NETWORK, X, Y, assert_refused, run, saved
from tests.crosscheck.cli.test_layers_option import LAYERS, ON_DATA, result_of, write_wave_files

EXAMPLES = 120
CERTIFY = "certify net.onnx --data data.npz --eps 0.05 --chunk-size 2 --json --records"
# Dask opens an HTTP port even without a dashboard.
LOOPBACK = "--host 127.0.0.1 --no-dashboard --dashboard-address 127.0.0.1:0"


def certify(records, *options):
    return run(*CERTIFY.split(), records, *options)


def lines_of(name):
    return sorted(Path(name).read_text().splitlines())


@pytest.fixture
def serial(tmp_path, monkeypatch):
    """The output of a serial run. The paths are relative, so no cluster can find the files."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(NETWORK, "net.onnx")
    generator = np.random.default_rng(0)
    rows = np.arange(EXAMPLES) % len(X)
    saved(tmp_path, X[rows] / 255 + generator.normal(0, 0.1, X[rows].shape), Y[rows])
    output = certify("serial").stdout
    assert 0 < json.loads(output)["certified"] < EXAMPLES
    return output


@pytest.fixture
def start():
    """Starts an installed command in a process group of its own, which ends with the test."""
    processes = []
    # A shell's background jobs ignore Ctrl-C, and their children would inherit that.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)

    def start(line, **options):
        command, *arguments = line.split()
        arguments = [Path(sys.executable).with_name(command), *arguments]
        processes.append(subprocess.Popen(arguments, start_new_session=True, text=True, **options))
        return processes[-1]

    yield start
    signal.signal(signal.SIGINT, previous)
    for process in processes:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def kill_after_the_first_chunk(process, monkeypatch):
    append = Records.append

    def killing(self, decisions):
        process.kill()
        append(self, decisions)

    monkeypatch.setattr(Records, "append", killing)


class NotInstalled:
    """Unpickles as the work does on a machine without the package."""

    def __reduce__(self):
        return __import__, ("a_package_that_is_not_installed",)


def test_local_processes_stop_at_ctrl_c_and_agree_with_the_serial_run(serial, start):
    process = start(f"dualcheck {CERTIFY} local --jobs 2", stderr=subprocess.PIPE)
    wait_until(lambda: Path("local").exists() and len(lines_of("local")) > 1)
    os.killpg(process.pid, signal.SIGINT)
    _, messages = process.communicate(timeout=60)
    assert process.returncode == 130
    assert messages.endswith("run the same command again to resume from local\n")
    assert "Traceback" not in messages
    assert certify("local").stdout == serial
    assert lines_of("local") == lines_of("serial")


# Each chunk leaves a file, and then never ends.
BUSY = """
import os, pathlib, time
from crosscheck.cli import main
from crosscheck.commands import certify

def decide(*arguments, **options):
    pathlib.Path(f"busy{os.getpid()}").touch()
    time.sleep(600)

certify.decide = decide
main()
"""


def test_busy_workers_end_when_their_parent_is_killed(serial, start):
    Path("run.py").write_text(BUSY)
    process = start(f"python run.py {CERTIFY} local --jobs 2")
    wait_until(lambda: len([*Path().glob("busy*")]) == 2)
    children = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    try:
        wait_until(lambda: all(map(has_ended, children)))
    finally:
        for child in itertools.filterfalse(has_ended, children):
            child.kill()


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_cluster_survives_a_worker_and_reports_a_lost_scheduler(serial, start, monkeypatch):
    folder = Path("cluster").resolve()
    folder.mkdir()
    where = f"{LOOPBACK} --scheduler-file scheduler.json"
    scheduler = start(f"dask scheduler {where} --port 0", cwd=folder)
    victim, _ = (start(f"dask worker {where} --no-nanny --nthreads 1", cwd=folder) for _ in "ab")
    wait_until((folder / "scheduler.json").exists)
    with Client(scheduler_file=str(folder / "scheduler.json"), set_as_default=False) as client:
        client.wait_for_workers(2, timeout=120)
        address = client.scheduler.address

    with monkeypatch.context() as patch:
        kill_after_the_first_chunk(victim, patch)
        result = certify("spread", "--scheduler", address)
    assert result.stdout == serial, result.output
    assert lines_of("spread") == lines_of("serial")
    assert victim.wait() == -signal.SIGKILL

    radius = "radius", NETWORK, "--data", DIGITS, "--tolerance", 0.01, "--chunk-size", 4
    assert run(*radius, "--scheduler", address).stdout == run(*radius).stdout

    # The workers run in another folder, so they have only the text of the file of layers.
    write_wave_files()
    wave = f"certify {ON_DATA} --eps 0.3 --chunk-size 2 {LAYERS}"
    assert result_of(f"{wave} --scheduler {address}") == result_of(wave)

    with monkeypatch.context() as patch:
        patch.setattr(workers, "PortableWork", lambda *arguments: NotInstalled())
        result = certify("missing", "--scheduler", address)
    assert result.exit_code == 2
    assert "install the same version on every worker" in result.stderr

    kill_after_the_first_chunk(scheduler, monkeypatch)
    monkeypatch.setattr(workers, "CONNECT_SECONDS", 2)
    result = certify("lost", "--scheduler", address)
    assert (result.exit_code, result.stdout) == (1, "")
    assert "scheduler was lost" in result.stderr
    assert set(lines_of("lost")) < set(lines_of("serial"))


@pytest.fixture
def deaf_address():
    """A port that this test holds, and on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"tcp://127.0.0.1:{held.getsockname()[1]}"


def assert_options_refused(cause, *options):
    assert_refused(run("certify", NETWORK, "--data", DIGITS, "--eps", 0.1, *options), cause)


def test_a_scheduler_that_cannot_be_reached_is_refused(deaf_address, monkeypatch):
    monkeypatch.setattr(workers, "CONNECT_SECONDS", 0.2)
    assert_options_refused("cannot reach", "--scheduler", deaf_address)
    assert_options_refused("cannot reach", "--scheduler", deaf_address.replace("tcp", "http"))


def test_a_missing_dask_is_explained(deaf_address, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert_options_refused("pip install 'dask[distributed]'", "--scheduler", deaf_address)


def test_bad_options_are_refused(deaf_address):
    assert_options_refused("--jobs is 0", "--jobs", 0)
    assert_options_refused("--chunk-size is -1", "--chunk-size", -1)
    assert_options_refused("--scheduler is empty", "--scheduler", "")
    assert_options_refused("exclude each other", "--jobs", 2, "--scheduler", deaf_address)
