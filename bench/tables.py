"""The tables and the plot of docs/performance.md, from the records: `python -m rgbtdet.bench.tables`."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from ..data.files import read_json, read_text, write_atomically
from .gpu_check import MODELS
from .timing import Row

RECORDS, PAGE, PLOT = Path("bench/results"), Path("docs/performance.md"), Path("docs/performance.png")
# The makers' figures: dense bfloat16 GFLOP a millisecond with float32 sums, and bytes a millisecond.
CARDS = {"RTX 4090": (165.2, 1.008e9), "H100 SXM": (989.4, 3.35e9)}
NOT_MEASURED = "not measured"
Group = dict[str, Row]  # The variants of one run, by name.


def groups(folder: Path) -> list[Group]:
    found: dict[Any, Group] = {}
    for path in sorted(folder.glob("*.json")):
        record = read_json(path)
        for row in record["rows"]:
            key = (path, row["name"], row["batch"], *row.get("shape", ()))
            found.setdefault(key, {})[row["variant"]] = row | {"environment": record["environment"]}
    return list(found.values())


def named(runs: list[Group], prefix: str) -> Iterator[tuple[Row, Group]]:
    """The runs of each model under `prefix`, with one of their rows."""
    for run in runs:
        if (row := next(iter(run.values())))["name"] in [prefix + model for model in MODELS]:
            yield row, run


def label(row: Row) -> list[Any]:
    return [row["environment"]["device"], f"`{row['name'].rpartition('/')[2]}`", row["batch"]]


def median(run: Group, variant: str) -> float | None:
    return run.get(variant, {}).get("median_ms")


def figure(value: float | None) -> str:
    return NOT_MEASURED if value is None else f"{value:.3g}" if value < 1000 else f"{value:,.0f}"


def against(run: Group, variant: str, unit: float = 1) -> str:
    """A variant's time, and how many times as long as ours that is."""
    theirs, ours = median(run, variant), median(run, "ours")
    return figure(theirs and theirs * unit) + (f" ({theirs / ours:.2f}x)" if theirs and ours else "")


def absent(runs: list[Group], prefix: str, batches: Sequence[int], figures: int) -> list[list[Any]]:
    """Rows for what no GPU has measured."""
    known = [label(row)[1:] for row, _ in named(runs, prefix) if row["environment"]["cuda"]]
    wanted = ([f"`{model}`", batch] for batch in batches for model in MODELS)
    return [["a GPU", *key, *[NOT_MEASURED] * figures] for key in wanted if key not in known]


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines) if lines[2:] else "Not measured."


def tables(runs: list[Group]) -> dict[str, str]:
    ours = ("median_ms", "p95_ms", "fps")
    models = (
        [*label(row), *(against(run, v) for v in ("eager", "compiled", "uncompiled"))]
        + [figure(run.get("ours", {}).get(key)) for key in ours]
        for row, run in named(runs, "")
    )
    costs = (
        label(row)
        + [
            f"{figure(x['first_result_s'])} s, {figure(x['peak_mb'])} MB" if (x := run.get(v)) else NOT_MEASURED
            for v in ("eager", "compiled", "uncompiled", "ours")
        ]
        for row, run in named(runs, "")
    )
    files = (
        [*label(row), row["frames"], *(figure(row[key]) for key in ("decoding_ms", "network_ms", "median_ms", "fps"))]
        for row, _ in named(runs, "files/")
    )
    training = (
        [
            *label(row),
            against(run, "eager"),
            against(run, "compiled"),
            *(figure(run["ours"][key]) for key in ("median_ms", "peak_mb")),
        ]
        for row, run in named(runs, "train/")
    )
    counts = (
        [
            label(row)[1],
            f"{row['gflops']:.0f}",
            *(run[v]["launches"] for v in ("compiled", "ours")),
            run["ours"]["longest_path"],
        ]
        + [f"{run[v]['bytes'] / 1e6:,.0f}" for v in ("compiled", "ours")]
        + [f"{row['gflops'] / rate:.2f}, {run['ours']['bytes'] / bandwidth:.2f}" for rate, bandwidth in CARDS.values()]
        for row, run in named(runs, "counts/")
    )
    kernels = (
        [
            *label(row),
            "x".join(map(str, row["shape"])),
            *(against(run, v, 1000) for v in ("eager", "compiled")),
            figure(1000 * row["median_ms"]),
            f"{share:.0%}" if (share := row["bandwidth_share"]) else "",
        ]
        for run in runs
        if "shape" in (row := run.get("ours", {})) and row["median_ms"]
    )
    environments = {row["environment"]["device"]: row["environment"] for run in runs for row in run.values()}
    versions = ("python", "torch", "triton")
    lead = ["device", "model", "batch"]
    return {
        "models": table(
            [*lead, "eager ms", "compiled ms", "uncompiled ms", "ours ms", "ours p95", "pairs a second"],
            [*models, *absent(runs, "", (1, 16), 6)],
        ),
        "costs": table([*lead, "eager", "compiled", "uncompiled", "ours"], costs),
        "files": table(
            [*lead, "files", "decoding ms", "network ms", "file to file ms", "pairs a second"],
            [*files, *absent(runs, "files/", (16,), 5)],
        ),
        "training": table([*lead, "eager ms", "compiled ms", "ours ms", "ours MB"], training),
        "counts": table(
            ["model", "GFLOP", "launches: compiled", "ours", "ours, longest path", "MB: compiled", "ours"]
            + [f"{card} floors, ms" for card in CARDS],
            counts,
        ),
        "kernels": table(
            ["device", "kernel", "batch", "shape", "eager µs", "compiled µs", "ours µs", "of copy"], kernels
        ),
        "environments": table(
            ["record", "date", *versions],
            ([name, x["date"], *(x[key] for key in versions)] for name, x in environments.items()),
        ),
    }


def rewritten(page: str, runs: list[Group]) -> str:
    """`page`, with what stands between `<!-- name -->` and `<!-- end -->` made anew."""
    made = tables(runs)
    return re.sub(r"(?s)<!-- (\w+) -->.*?<!-- end -->", lambda m: f"<!-- {m[1]} -->\n{made[m[1]]}\n<!-- end -->", page)


def plot(runs: list[Group], path: Path) -> None:
    panels: dict[str, dict[str, Group]] = {}
    for row, run in named(runs, ""):
        panels.setdefault(f"{row['environment']['device']}\nbatch {row['batch']}", {})[row["name"]] = run
    sheet = Figure(figsize=(max(4 * len(panels), 6), 3.6), layout="constrained")
    for axes, (title, models) in zip(sheet.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for slot, variant in enumerate(("eager", "compiled", "uncompiled", "ours")):
            rates = {x: run[variant]["fps"] for x, run in enumerate(models.values()) if variant in run}
            bars = axes.bar([x + 0.22 * (slot - 1.5) for x in rates], list(rates.values()), 0.21, label=variant)
            axes.bar_label(bars, [figure(rate) for rate in rates.values()], fontsize=7)
        axes.set_xticks(range(len(models)), list(models))
        axes.set(title=title, ylabel="pairs a second")
    sheet.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    sheet.savefig(path)


if __name__ == "__main__":
    current = groups(RECORDS)
    write_atomically(PAGE, rewritten(read_text(PAGE), current).encode())
    plot(current, PLOT)
