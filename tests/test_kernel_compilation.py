"""The contract's third proof: every kernel compiles for each GPU, and fits it."""

import json
import os
import subprocess
import sys
from itertools import product

import pytest

from helpers import DTYPES, ROOT

pytest.importorskip("triton")
RTX_SHARED_MEMORY = 99 * 1024
# Each takes up to two minutes. These cover every architecture and every precision; EVERY_TARGET=1 takes all 15 pairs.
SAMPLE = [(80, "float32"), (86, "float16"), (89, "bfloat16"), (90, "bfloat16"), (120, "bfloat16")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sm", "dtype"), list(product(dict(SAMPLE), DTYPES)) if os.environ.get("EVERY_TARGET") else SAMPLE
)
def test_kernels_compile_and_fit(sm, dtype):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, ROOT / "tests/compile_kernels.py", str(sm), dtype]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    binaries = json.loads(done.stdout)

    sources = "".join(path.read_text() for path in (ROOT / "kernels").glob("*.py"))
    assert len({binary["kernel"] for binary in binaries}) == sources.count("_kernel(") - sources.count("use_kernel(")
    for binary in binaries:
        assert binary["shared"] <= RTX_SHARED_MEMORY, binary
        assert binary["spills"] == 0, binary
        if binary["constants"].get("CHANNELS", 0) >= 64:
            assert binary["wide_loads"] > 0, binary
