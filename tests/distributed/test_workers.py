"""`MultiWorkerMirroredStrategy` in two processes on loopback, against one device."""

import contextlib
import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest

from tests import quick_xla
from tests.distributed import scenes, worker
from tests.support import ROOT, assert_same, only_on


def free_addresses(count):
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]


@contextlib.contextmanager
def started(addresses, index, folder):
    config = {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}}
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    environment |= {"TF_CONFIG": json.dumps(config), "XLA_FLAGS": quick_xla.FLAGS}
    command = [sys.executable, "-m", worker.__name__, folder / f"{index}.npz"]
    with (
        (folder / f"{index}.log").open("w") as log,
        subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log) as process,
    ):
        try:
            yield process
        finally:
            process.kill()  # A worker waits for ever for one that has failed.


@pytest.mark.slow
@only_on("tensorflow")
def test_two_workers_stay_identical_and_give_the_result_of_one_device(tmp_path):
    addresses = free_addresses(2)
    with started(addresses, 0, tmp_path) as chief, started(addresses, 1, tmp_path) as other:
        with contextlib.suppress(subprocess.TimeoutExpired):
            chief.wait(400)
            other.wait(60)
        logs = [log.read_text() for log in tmp_path.glob("*.log")]
        assert chief.returncode == other.returncode == 0, "\n".join(logs)
    first, second = (dict(np.load(tmp_path / f"{index}.npz")) for index in range(2))
    assert "manual0" in first
    for name in first:
        assert_same(first[name], second[name])
    start, end = ([first[k] for k in first if k.startswith(name)] for name in ("start", "end"))
    alone = scenes.network(worker.optimizer())
    alone.set_weights(start)
    scenes.assert_all_close(scenes.state_of(scenes.fit(alone)), end)
