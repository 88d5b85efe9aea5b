"""All that needs a GPU, unattended and with no network: `python -m rgbtdet.bench.gpu_check [STEP ...]`.

Each step is a process of its own, stopped after `--limit` seconds, and writes its result as it ends. One that
fails does not stop the rest. Compiled code is cached, so a step that ran out of time gets further when repeated.
This module needs neither tyro nor pycocotools, which GPU hosts may lack.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import as_completed
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..data.files import write_json
from ..infer.terminal import say, show_table
from ..model.config import PRESETS, miniature
from .workers import SKIPPED, alone, crew, supervise

MODELS = ("hybrid", "qa2fdet", "coxnet", "hybrid-lite")
VARIANTS = ("eager", "compiled", "ours", "uncompiled")
# In order of worth, for when time runs out.
STEPS = (
    "doctor",
    "tests",
    "kernels-1",
    *(f"model-{name}-1" for name in MODELS),
    "profile-hybrid",
    *(f"train-{name}-8" for name in MODELS),
    *(f"model-{name}-16" for name in MODELS),
    "kernels-8",
    "kernels-32",
    "sanitizer",
)
# One step of each kind: the others differ from these only in the values that they pass.
REHEARSAL = ("doctor", "tests", "kernels-1", "model-hybrid-1", "profile-hybrid", "train-hybrid-8", "sanitizer")


def run_step(step: str, options: argparse.Namespace) -> int:
    out, toy = options.out, options.toy
    kind, *details = step.split("-")
    if kind in ("tests", "sanitizer"):
        return run_tests(kind == "sanitizer", toy)

    from ..model.speed import choose_speed
    from .doctor import doctor
    from .profile import profile
    from .records import keep
    from .suite import benchmark
    from .timing import Plan

    if kind == "doctor":
        report = doctor()
        write_json(out / "doctor.json", report)
        return not all(row["ok"] for row in report["kernels"])
    name = "-".join(part for part in details if not part.isdigit()) or MODELS[0]
    config, plan = (
        PRESETS[name],
        Plan(choose_speed(), options.variants, seconds=0.5, alone=partial(alone, options.worker)),
    )
    if kind == "kernels":
        config = PRESETS["coxnet"]  # The papers' widths and levels.
    if toy:
        # The interpreter's time grows with the cells, so the rehearsal starts at stride 8.
        config = replace(miniature(config), size=(64, 64), strides=(8, 16, 32), clfm_source="same")
        # Models' graphs are traced, but not built: that takes a CPU many minutes, and has tests of its own.
        ours = replace(choose_speed(compile=True), backend="triton", compiler="aot_eager")
        left_out = "ours" if kind == "model" else "uncompiled"
        variants = [variant for variant in plan.variants if variant != left_out]
        plan = replace(plan, ours=ours, variants=variants, seconds=0, best_mode="default", levels=1)
    if kind == "profile":
        shutil.rmtree(out / step, ignore_errors=True)
        with plan.alone():
            profile(config, replace(plan.ours, compile_mode=None), 1, out / step)
        return 0
    assert kind in ("kernels", "model", "train")
    record = benchmark(kind, name, config, [1 if toy else int(details[-1])], plan)  # type: ignore[arg-type]
    for row in record["rows"] if toy else ():
        row |= dict.fromkeys(row.keys() & {"median_ms", "p95_ms", "fps", "first_result_s", "waiting_share"})
    with plan.alone():
        say(f"Recorded in {keep(record, options.records)}")
    return 0


def run_tests(sanitized: bool, toy: bool) -> int:
    command = [sys.executable, "-P", "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/gpu"]
    if sanitized or toy:
        command += ["-k", "odd_sizes and float16" if toy else "odd_sizes"]
    environment = dict(os.environ)
    if sanitized and not toy:
        if not (sanitizer := shutil.which("compute-sanitizer")):
            say("compute-sanitizer is not installed, so nothing was checked")
            return SKIPPED
        command = [sanitizer, "--error-exitcode", "1", *command]
        environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"  # Or an overrun lands in the allocator's own block.
    return subprocess.run(command, env=environment, check=False).returncode


def launch(step: str, options: argparse.Namespace, shared: Path) -> dict[str, object]:
    command = [sys.executable, "-P", "-m", __spec__.name, step, "--worker", str(shared), *["--toy"] * options.toy]
    command += ["--out", str(options.out), "--records", str(options.records), "--variants", *options.variants]
    log = options.out / f"{step}.log"
    result = supervise(command, log, shared, options.limit)
    for line in [f"== {step}", *log.read_text(encoding="utf-8", errors="replace").splitlines()[-40:]]:
        say(line)
    return {"step": step, **result}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"steps: {' '.join(STEPS)}")
    parser.add_argument("steps", nargs="*", metavar="STEP", help="by default, all")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check"), help="for logs, traces and the summary")
    parser.add_argument("--records", type=Path, help="by default bench/results; with --toy, the --out folder")
    parser.add_argument("--limit", type=float, default=570, help="seconds for each step")
    parser.add_argument("--toy", action="store_true", help="rehearse at toy size on the CPU; no time is recorded")
    parser.add_argument("--jobs", type=int, default=1, help="steps that compile at once; each is timed alone")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS, help="those to time")
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.steps) - set(STEPS):
        parser.error(f"no step is named {', '.join(sorted(unknown))}: choose from {' '.join(STEPS)}")
    options.records = options.records or (options.out if options.toy else Path("bench/results"))
    if options.worker:
        return run_step(options.steps[0], options)

    if options.toy:
        os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    else:
        import torch

        if not torch.cuda.is_available():
            parser.error("PyTorch sees no GPU: rehearse on the CPU with --toy (make gpu-check TOY=1)")
    options.out.mkdir(parents=True, exist_ok=True)
    results = []
    steps = options.steps or (REHEARSAL if options.toy else STEPS)
    with tempfile.TemporaryDirectory() as shared, crew(options.jobs, Path(shared)) as pool:
        for done in as_completed([pool.submit(launch, step, options, Path(shared)) for step in steps]):
            results.append(done.result())
            write_json(options.out / "summary.json", results)
    show_table(f"Logs are in {options.out}", list(results[0]), (list(row.values()) for row in results))
    return not all(row["result"] in ("ok", "skipped") for row in results)


if __name__ == "__main__":
    sys.exit(main())
