"""The CSV file of a run, and plots of such files."""

import csv
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.figure import Figure

Row = dict[str, Any]


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A name that no user's file has, which takes the place of `path` once it is written."""
    unfinished = path.with_name(f".{uuid.uuid4().hex}-{path.name}")
    try:
        yield unfinished
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def write(path: Path, rows: list[Row]) -> None:
    """Rewritten whole from the run's state, so a resume neither repeats nor loses a row."""
    with replacing(path) as unfinished, unfinished.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def read(path: Path) -> dict[str, list[float]]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    if not rows:
        raise ValueError(f"{path} has no rows of metrics")
    try:
        return {name: [float(row[name]) for row in rows] for name in PLOTTED}
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} is not a metrics file as the examples write it: {error!r}"
        ) from error


PLOTTED = (
    "step",
    "train_loss",
    "val_loss",
    "val_accuracy",
    "averaged_val_loss",
    "averaged_val_accuracy",
)


def plot(paths: list[Path]) -> Figure:
    figure, axes = plt.subplots(1, 3, figsize=(13, 4), layout="constrained")
    for index, path in enumerate(paths):
        columns, name = read(path), path.parent.name
        average = "EMA" if name == "plain" else "averaged_weights"
        width = 4 if name == "plain" else 1.5  # without jumps, the two curves coincide
        for axis, metric in zip(axes, PLOTTED[1:], strict=False):
            axis.plot(columns["step"], columns[metric], f"C{index}.-", label=name, lw=width)
            if averaged := columns.get(f"averaged_{metric}"):
                axis.plot(columns["step"], averaged, f"C{index}--", label=f"{name}, {average}")
            axis.set(xlabel="steps", ylabel=metric.replace("val_", "validation ").replace("_", " "))
    axes[2].legend()
    return figure
