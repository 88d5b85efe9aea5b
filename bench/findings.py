"""A study's results, written as Markdown, JSON and a plot."""

from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

from matplotlib.figure import Figure

from ..data.files import write_atomically, write_json
from ..infer.terminal import say, show_table
from ..train.plots import png
from .study import Study


def headline(scores: dict[str, Any]) -> dict[str, float | None]:
    """AP50 over all classes and, where there are others, for people."""
    people = [row["AP50"] for name, row in scores["per_class"].items() if name.casefold() == "person"]
    return {"AP50": scores["AP50"]} | ({"person AP50": people[0]} if people and len(scores["per_class"]) > 1 else {})


def spread(values: Sequence[float | None]) -> tuple[float, float]:
    known = [x for x in values if x is not None] or [float("nan")]
    return fmean(known), stdev(known) if len(known) > 1 else 0


def cell(value: Any) -> str:
    """A list holds one figure for each seed."""
    if not isinstance(value, list):
        return "-" if value is None else f"{value:.3g}" if isinstance(value, float) else str(value)
    mean, deviation = spread(value)
    return "-" if mean != mean else f"{mean:.3f}" + f" ± {deviation:.3f}" * (len(value) > 1)


def publish(
    study: Study, name: str, title: str, rows: Sequence[Mapping[str, Any]], figure: Figure | None, note: str = ""
) -> dict[str, Any]:
    header = list(dict.fromkeys(key for row in rows for key in row))
    cells = [[cell(row.get(key)) for key in header] for row in rows]
    method, path = f"{study.method} {note}".strip(), study.options.out / name
    table = "\n".join(f"| {' | '.join(line)} |" for line in (header, ["---"] * len(header), *cells))
    text = f"# {title}\n\n{method}\n\n{table}\n"
    if figure:
        write_atomically(path.with_suffix(".png"), png(figure))
        text += f"\n![The same figures as a plot]({name}.png)\n"
    write_atomically(path.with_suffix(".md"), text.encode())
    findings = {"title": title, "method": method, "seeds": list(study.seeds), "rows": rows}
    write_json(path.with_suffix(".json"), findings)
    show_table(f"{title}. {method}", header, cells)
    say(f"Written to {path}.md")
    return {name: findings}


def bars(title: str, values: Mapping[str, Sequence[float | None]]) -> Figure:
    figure = Figure(figsize=(7, 1.2 + 0.35 * len(values)), layout="constrained")
    axes = figure.subplots()
    means, deviations = zip(*map(spread, values.values()), strict=True)
    axes.barh(list(values), means, xerr=deviations)
    axes.set(title=title, xlabel="AP50", xlim=(0, 1))
    axes.invert_yaxis()
    return figure


def lines(title: str, unit: str, steps: Sequence[float], values: Mapping[str, Sequence[Sequence[Any]]]) -> Figure:
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for label, points in values.items():
        means, deviations = zip(*map(spread, points), strict=True)
        axes.errorbar(steps, means, deviations, marker="o", label=label)
    axes.set(title=title, xlabel=unit, ylabel="AP50", ylim=(0, 1))
    axes.legend()
    return figure
