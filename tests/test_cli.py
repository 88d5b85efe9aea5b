import json
import subprocess
import sys

import pytest

from rgbtdet.cli import COMMANDS
from rgbtdet.infer.terminal import show_table

SMALL = ["--backbone", "test_resnet", "--channels", 16, "--size", 96, 64, "--device", "cpu"]


def python(code):
    return subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True)


@pytest.mark.parametrize("command", COMMANDS)
def test_help(cli, command):
    status, out, _ = cli(command, "--help")
    assert status == 0
    assert "--json" in out


def test_help_scoring_and_calibrating_do_not_import_torch():
    modules = "rgbtdet.cli, rgbtdet.eval.files, rgbtdet.eval.report, rgbtdet.infer.calibrate"
    code = f"import sys, {modules}; print('torch' in sys.modules)"
    assert python(code).stdout == "False\n"


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train --data {tmp}/none --out {tmp}/out", "none does not exist"),
        ("train --data {scenes} --out {tmp}/out --model yolo", "no preset 'yolo': choose from baseline"),
        ("train --data {scenes} --out {tmp}/out --epochs 0", "--epochs must be"),
        ("train --data {scenes} --out {tmp}/text.jpg", "text.jpg is a file"),
        ("train --data {scenes} --out {tmp}/out --backbone resnet10t", "--no-pretrained"),
        ("train --data {scenes} --out {tmp}/out --device tpu", "no device 'tpu'"),
        ("info --model yolo", "no preset 'yolo'"),
        ("eval --data {tmp}/none --weights {weights}", "none does not exist"),
        ("eval --data {scenes} --weights {tmp}/text.jpg", "text.jpg is not a safetensors file"),
        ("eval --data {scenes} --weights {weights} --split test", "no 'test' split"),
        ("eval --data {scenes} --weights {weights} --json {weights}", "one of this command's inputs"),
        ("predict {tmp}/none --weights {weights} --out {tmp}/out", "none does not exist"),
        ("predict {tmp} --weights {weights} --out {tmp}/out", "is never written to"),
        ("predict {scenes}/val --weights {weights} --out {tmp}/out --height -3", "--height is -3"),
        ("predict {scenes}/val --weights {weights} --out {tmp}/out --calibration {tmp}/text.jpg", "not valid JSON"),
        ("export --weights {weights} --out {tmp}/text.jpg", "text.jpg exists"),
        ("predict {scenes}/val --weights {weights} --out {tmp}/out --json {tmp}/out/detections.json", "or results"),
        ("eval --data {scenes} --weights {weights} --json {scenes}/val_thermal.json", "this command's inputs"),
        ("predict {scenes}/val --weights {weights} --out {tmp}/text.jpg/out", "Not a directory"),
        ("train --data {scenes} --out {tmp}/out --recipe paper --augment.zoom 2", "only mirrors"),
        (
            "predict --visible {scenes}/val/thermal/00000.jpg --thermal {scenes}/val/visible/00000.jpg --out {tmp}/out",
            "wrong way round",
        ),
        ("check {tmp}", "Found text.jpg"),
        ("study ablation --data {scenes} --out {tmp}/out --tables 4", "no table '4'"),
        ("predict {scenes}/val --weights {tmp}/none --out {tmp}/out", "none does not exist"),
        (
            "predict --visible {tmp}/text.jpg --thermal {tmp}/text.jpg --weights {weights} --out {tmp}/out",
            "text.jpg is not a readable image",
        ),
        ("score --labels {tmp}/text.jpg --detections {tmp}/none --protocol coco", "text.jpg, line 1: not valid JSON"),
    ],
)
def test_bad_input_gives_one_message_and_writes_nothing(cli, scenes, weights, tmp_path, command, cause):
    (tmp_path / "text.jpg").write_text("no picture")
    status, _, err = cli(*(word.format(tmp=tmp_path, scenes=scenes, weights=weights) for word in command.split()))
    assert status == 1
    [message] = err.splitlines()
    assert message.startswith("error: ")
    assert cause in message
    assert [path.name for path in tmp_path.iterdir()] == ["text.jpg"]


@pytest.mark.parametrize(("ending", "status"), [("pass", 0), ("sys.exit(3)", 3), ("1 / 0", 1)])
def test_the_program_leaves_with_its_status_after_exit_handlers_and_output(ending, status, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    main = f"def main(): atexit.register(print, 'late', end=''); {ending}"
    code = f"import atexit, sys, rgbtdet.cli as cli\n{main}\ncli.main = main; cli.program()"
    result = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout) == (status, "late")


def test_help_into_a_closed_pipe_is_quiet():
    command = [sys.executable, "-P", "-u", "-m", "rgbtdet", "--help"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


def test_names_stay_text_in_the_terminal(capsys):
    show_table("[bold]", ["class"], [["[red]x[/red] :smile: \x1b[2J"]])
    out = capsys.readouterr().out
    assert "[bold]" in out
    assert "[red]x[/red] :smile: \\x1b[2J" in out


@pytest.fixture
def figures(cli, tmp_path):
    def run(*arguments):
        status, _, err = cli(*arguments, "--json", tmp_path / "figures.json")
        assert status == 0, err
        return json.loads((tmp_path / "figures.json").read_text())

    return run


def test_score(figures, scenes, tmp_path):
    labels = scenes / "val_thermal.json"
    found = [{**entry, "score": 1} for entry in json.loads(labels.read_text())["annotations"]]
    (tmp_path / "found.json").write_text(json.dumps(found))
    scores = figures("score", "--labels", labels, "--detections", tmp_path / "found.json", "--protocol", "coco")
    assert scores["AP"] == scores["per_class"]["person"]["AP"] == 1
    assert scores["APl"] is None


def test_info(figures):
    info = figures("info", "--model", "qa2fdet", *SMALL[:-2])
    assert list(info["modules"]) == ["Backbone", "FPN", "SDE", "QPE", "CCM", "PGF", "Head"]
    assert info["gflops"] == 2 * info["gmacs"] > 0


def test_doctor(figures):
    pytest.importorskip("triton")
    results = {row["name"]: row["ok"] for row in figures("doctor")["kernels"]}
    assert results == dict.fromkeys(
        ["dct_pool", "window_attention", "haar_split", "haar_merge", "group_norm_relu", "nms"], True
    )


def test_doctor_fails_with_a_kernel(cli, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr("rgbtdet.bench.doctor.kernel_error", lambda case: 0.5)
    status, out, _ = cli("doctor")
    assert status == 1
    assert "FAILED" in out


@pytest.mark.parametrize(("what", "name"), [("model", "coxnet"), ("train", "train/coxnet")])
def test_bench(figures, what, name):
    ours = "uncompiled" if what == "model" else "ours"
    record = figures("bench", what, "--model", "coxnet", *SMALL, "--variants", "eager", ours, "--seconds", 0)
    assert {"device", "commit"} <= record["environment"].keys()
    expected = [(name, "eager"), (name, ours), *[(f"files/{name}", "ours")] * (what == "model")]
    assert [(row["name"], row["variant"]) for row in record["rows"]] == expected
    assert all(0 < row["median_ms"] <= row["p95_ms"] for row in record["rows"])
    assert all(row["peak_mb"] > 1 for row in record["rows"][:2])


@pytest.mark.slow
def test_counts(figures):
    compiled, ours = figures("bench", "counts", "--model", "baseline", *SMALL)["rows"]
    assert 0 < ours["longest_path"] < ours["launches"] < compiled["launches"]
    assert min(ours["bytes"], compiled["bytes"]) > 96 * 64 * 4


def test_kernels_have_no_speed_on_a_cpu(figures):
    rows = figures("bench", "kernels", *SMALL, "--variants", "eager", "ours", "--seconds", 0)["rows"]
    assert {(row["variant"], row["median_ms"] is None) for row in rows} == {("eager", False), ("ours", True)}


def test_profile_names_every_module(figures, tmp_path):
    summary = figures("profile", "--model", "hybrid", *SMALL, "--out", tmp_path / "out")
    ranges = {event.get("name") for event in json.loads((tmp_path / "out/trace.json").read_text())["traceEvents"]}
    modules = {"Backbone", "FPN", "SDE", "CLFM", "CCM", "GSA", "Trust", "Head"}
    assert {row["name"] for row in summary["modules"]} == modules <= ranges
    assert summary["operations"][0]["ms"] >= summary["operations"][-1]["ms"] > 0


def test_profile_of_a_training_step(figures, tmp_path):
    figures("profile", "--model", "baseline", "--train", *SMALL, "--out", tmp_path / "out")
    trace = (tmp_path / "out/trace.json").read_text()
    assert all(name in trace for name in ("Backbone", "ConvolutionBackward", "Optimizer.step"))


def test_everything_runs_without_triton(weights, scenes, tmp_path):
    command = ["predict", str(scenes / "val"), "--weights", str(weights), "--out", str(tmp_path), "--device", "cpu"]
    done = python(
        f"import sys; sys.modules['triton'] = None; from rgbtdet.cli import main; main({command!r}); main(['doctor'])"
    )
    assert done.returncode == 0, done.stderr
    assert "in 4 frames" in done.stdout
    assert "Triton is not installed" in done.stdout
