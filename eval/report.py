"""Scores as a table."""

from typing import Any

from ..infer.terminal import show_table


def fraction(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def show_scores(title: str, scores: dict[str, Any]) -> None:
    keys = [key for key in scores if key.startswith("AP")]
    rows = [("all", scores), *scores["per_class"].items()]
    header = ["class", *(key.replace("_", " ") for key in keys)]
    show_table(title, header, ([name, *(fraction(row[key]) for key in keys)] for name, row in rows))
