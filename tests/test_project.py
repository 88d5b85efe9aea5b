"""The repository's own rules, and its two make targets that users meet."""

import ast
import json
import re
import shutil
import subprocess
import sys
import time
import tomllib

import pytest
from PIL import Image

from rgbtdet.bench import tables
from rgbtdet.bench.gpu_check import REHEARSAL, STEPS
from rgbtdet.bench.records import keep
from rgbtdet.bench.workers import alone, crew, supervise

from helpers import ROOT

LAYERS = ["rgbtdet", "bench", "train", "eval", "infer", "model", "data", "kernels"]


def test_every_folder_is_installed_under_rgbtdet():
    setuptools = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    folders = {path.parent.name for path in ROOT.glob("*/__init__.py")}
    assert folders == set(LAYERS)
    assert not [path for folder in folders for path in (ROOT / folder).glob("*/**/*.py")]
    expected = {name if name == "rgbtdet" else f"rgbtdet.{name}": name for name in folders}
    assert setuptools["package-dir"] == expected
    assert set(setuptools["packages"]) == set(expected)


@pytest.mark.parametrize("layer", LAYERS[1:])
def test_imports_point_down(layer):
    for path in (ROOT / layer).glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == 2:
                target = (node.module or node.names[0].name).split(".")[0]
                assert LAYERS.index(target) > LAYERS.index(layer), path
            elif isinstance(node, ast.Import | ast.ImportFrom):
                assert "rgbtdet" not in ast.unparse(node), path


def test_records_are_merged_by_row(tmp_path):
    def record(commit, *batches):
        rows = [{"name": "coxnet", "variant": "ours", "batch": batch} for batch in batches]
        return {"environment": {"device": "NVIDIA RTX 4090", "commit": commit}, "rows": rows}

    keep(record("old", 1, 16), tmp_path)
    keep(record("new", 1), tmp_path)
    rows = json.loads((tmp_path / "nvidia-rtx-4090.json").read_text())["rows"]
    assert [(row["batch"], row["commit"]) for row in rows] == [(1, "new"), (16, "old")]


def gpu_check(out, *arguments):
    command = [sys.executable, "-P", "-m", "rgbtdet.bench.gpu_check", "--toy", "--out", out, *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    return done, {row["step"]: row["result"] for row in json.loads((out / "summary.json").read_text())}


def test_a_failing_gpu_step_does_not_stop_the_rest(tmp_path):
    done, results = gpu_check(tmp_path, "--limit", "0.01", "doctor", "tests")
    assert done.returncode == 1
    assert results == {"doctor": "TIMED OUT", "tests": "TIMED OUT"}


@pytest.mark.slow
def test_gpu_check_runs_at_toy_size(tmp_path):
    assert {step.split("-")[0] for step in STEPS} == {step.split("-")[0] for step in REHEARSAL}
    done, results = gpu_check(tmp_path, "--limit", "1500")
    assert results == dict.fromkeys(REHEARSAL, "ok"), done.stdout
    [record] = tmp_path.glob("*threads.json")
    rows = json.loads(record.read_text())["rows"]
    assert {"hybrid", "train/hybrid", "haar_merge+backward"} <= {row["name"] for row in rows}
    assert {row["median_ms"] for row in rows} == {None}


@pytest.mark.slow
def test_the_demo_learns(cli, tmp_path):
    assert cli("demo", "--out", tmp_path)[0] == 0
    assert json.loads((tmp_path / "scores.json").read_text())["AP50"] >= 0.6
    assert Image.open(tmp_path / "results/pictures/thermal/00000.jpg").size == (1284, 512)


def test_the_performance_page_shows_the_records():
    page = (ROOT / tables.PAGE).read_text(encoding="utf-8")
    assert tables.rewritten(page, tables.groups(ROOT / tables.RECORDS)) == page, "run python -m rgbtdet.bench.tables"
    assert tables.rewritten(page, []) != page


def test_a_worker_that_is_timing_stops_the_others(tmp_path):
    beat = tmp_path / "beat"
    beating = f"import time\nwhile True: open({str(beat)!r}, 'a').write('.'); time.sleep(0.01)"
    with crew(1, tmp_path) as pool:
        pool.submit(supervise, [sys.executable, "-c", beating], tmp_path / "beating.log", tmp_path, 60)
        while not beat.exists():
            time.sleep(0.01)
        with alone(tmp_path):
            stopped_at = beat.read_text()
            time.sleep(0.2)
            assert beat.read_text() == stopped_at
        while beat.read_text() == stopped_at:
            time.sleep(0.01)
    assert not list(tmp_path.glob("*.pid"))


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_docs_python_examples_run(page, scenes, weights, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, source in {"a.jpg": "visible", "b.jpg": "thermal"}.items():
        shutil.copy(scenes / "val" / source / "00000.jpg", name)
    shutil.copy(weights, "best.safetensors")
    [example] = re.findall(r"(?s)```python\n(.*?)```", (ROOT / page).read_text("utf-8"))
    exec(example, names := {})
    assert names["found"].boxes.shape == (len(names["found"].labels), 4)


def test_the_docs_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            if anchor:
                titles = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
                assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in titles], (page, anchor)
