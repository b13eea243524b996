"""Starting a launcher as a user would, and watching its processes."""

import json
import subprocess
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
RANK = Path(__file__).with_name("rank.py")


def wait_until(condition, what, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Job:
    """A launcher in a session of its own, with its output in a file in `folder`."""

    def __init__(self, command, folder, **options):
        self.folder = folder
        self.processes = []
        with open(folder / "output", "wb") as output:
            self.launcher = subprocess.Popen(
                list(map(str, command)), stdout=output, stderr=output, start_new_session=True, **options
            )

    @property
    def output(self):
        return (self.folder / "output").read_text(encoding="utf-8")

    def wait_for(self, *names):
        def present():
            ended = self.launcher.poll() is not None
            found = all((self.folder / name).exists() for name in names)
            assert found or not ended, self.output
            return found

        wait_until(present, names)

    def ranks(self, count=2):
        """What each rank of rank.py announced. Also notes the job's processes, to check later that none is left."""
        self.wait_for(*(f"{rank}.json" for rank in range(count)))
        if self.launcher.poll() is None:
            self.processes += psutil.Process(self.launcher.pid).children(recursive=True)
        return [json.loads((self.folder / f"{rank}.json").read_text()) for rank in range(count)]

    def status(self, seconds=30):
        status = self.launcher.wait(seconds)
        wait_until(lambda: not any(map(is_alive, self.processes)), "the job's processes to end", 30)
        return status

    def close(self):
        self.launcher.kill()
        self.launcher.wait()
        for process in filter(is_alive, self.processes):
            process.kill()
