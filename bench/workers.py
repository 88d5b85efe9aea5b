"""Steps as processes of their own. Several may compile at once, but whichever is timing stops the others."""

import fcntl
import os
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

SKIPPED = 77
DRAIN = 0.2  # Seconds for a GPU to finish what the stopped processes had queued.


@contextmanager
def crew(jobs: int, folder: Path) -> Iterator[ThreadPoolExecutor]:
    """Threads to call `supervise` from. The workers know of each other through `folder`, and none outlives this."""
    with ThreadPoolExecutor(jobs) as pool:
        try:
            yield pool
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            _signal_others(folder, signal.SIGKILL)


def supervise(command: Sequence[str], output: Path, folder: Path, limit: float) -> dict[str, object]:
    """Run `command` for `limit` seconds at most."""
    start, marker = time.perf_counter(), folder / f"{output.stem}.pid"
    with output.open("wb") as log:
        with _turn(folder):
            worker = subprocess.Popen(command, stdout=log, stderr=subprocess.STDOUT, start_new_session=True)
            marker.write_text(str(worker.pid))
        try:
            result = {0: "ok", SKIPPED: "skipped"}.get(worker.wait(limit), "FAILED")
        except subprocess.TimeoutExpired:
            result = "TIMED OUT"
        finally:
            marker.unlink()
            with suppress(ProcessLookupError):
                os.killpg(worker.pid, signal.SIGKILL)  # With the compiler's processes.
            worker.wait()
    with _turn(folder):
        _signal_others(folder, signal.SIGCONT)  # In case it was killed while timing.
    return {"result": result, "seconds": round(time.perf_counter() - start)}


@contextmanager
def alone(folder: Path) -> Iterator[None]:
    """For a worker: the machine to itself."""
    with _turn(folder):
        if _signal_others(folder, signal.SIGSTOP):
            time.sleep(DRAIN)
        try:
            yield
        finally:
            _signal_others(folder, signal.SIGCONT)


@contextmanager
def _turn(folder: Path) -> Iterator[None]:
    with (folder / "turn.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _signal_others(folder: Path, number: int) -> int:
    reached = 0
    for marker in folder.glob("*.pid"):
        with suppress(FileNotFoundError, ProcessLookupError):
            if (group := int(marker.read_text())) != os.getpgrp():
                os.killpg(group, number)
                reached += 1
    return reached
