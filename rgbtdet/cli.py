"""The command line: parsing, and one clear message for whatever goes wrong with the input."""

import atexit
import ctypes
import gc
import io
import logging
import os
import platform
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import tyro

from rgbtdet import commands
from rgbtdet.data.errors import InputError, InputNotice
from rgbtdet.infer.terminal import complain

COMMANDS: dict[str, Any] = {
    "demo": commands.Demo,
    "predict": commands.Predict,
    "calibrate": commands.Calibrate,
    "export": commands.Export,
    "check": commands.Check,
    "train": commands.Train,
    "eval": commands.Eval,
    "score": commands.Score,
    "info": commands.Info,
    "doctor": commands.Doctor,
    "bench": commands.Bench,
    "profile": commands.Profile,
    "study": commands.Study,
}


def program() -> None:
    """`main`, as a process of its own. Taking PyTorch's objects apart at exit would take a fifth of a short job."""

    def leave() -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)

    atexit.register(leave)  # Before any library's handler, so that it runs after them all.
    try:
        main()
    except BrokenPipeError:  # As in `rgbtdet --help | head`.
        os._exit(141)
    except BaseException:
        atexit.unregister(leave)
        raise


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    command = tyro.extras.subcommand_cli_from_dict(
        COMMANDS,
        prog="rgbtdet",
        description="Find tiny people in paired visible and thermal drone images.",
        args=arguments,
    )
    keep_freed_memory()
    gc.set_threshold(100_000)  # Collecting while PyTorch is imported takes a tenth of a one-frame job.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler logs its start and stop as errors.
    logging.getLogger("timm").setLevel(logging.ERROR)  # It lists the classifier's weights, which no stream uses.
    logging.getLogger("torch.utils.flop_counter").setLevel(logging.ERROR)  # It misses Triton, which is optional.
    said: set[str] = set()

    def note(message: Warning | str, *_: Any, **__: Any) -> None:
        if str(message) not in said:
            said.add(str(message))
            complain("note", message)

    with warnings.catch_warnings():
        warnings.simplefilter("always", InputNotice)
        warnings.filterwarnings("ignore", module="PIL")  # What it warns of is harmless, or refused by the reader.
        warnings.showwarning = note
        try:
            command.run()
        except InputError as error:
            _fail(error)
        except OSError as error:
            _fail(f"{error.filename}: {error.strerror}" if error.filename else error)
        except KeyboardInterrupt:
            _fail("interrupted", 130)


def keep_freed_memory() -> None:
    """Stop glibc from handing every large tensor back to the system, to be faulted in again on the next step.

    That took a third of a training step on two CPU cores.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, never = -1, -3, -1
        ctypes.CDLL(None).mallopt(trim_threshold, never)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**30)


def _fail(message: object, status: int = 1) -> NoReturn:
    complain("error", message)
    sys.exit(status)
