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
    """Write all rows anew, so that a resume neither repeats nor loses one."""
    # A resumed run may log columns that its first rows lack.
    columns = list(dict.fromkeys(name for row in rows for name in row))
    with replacing(path) as unfinished, unfinished.open("w", newline="") as file:
        writer = csv.DictWriter(file, columns)
        writer.writeheader()
        writer.writerows(rows)


def read(path: Path) -> dict[str, list[float]]:
    """Also as a spreadsheet saves it again: with semicolons or tabs, a title or empty rows."""
    lines = path.read_text(encoding="utf-8-sig").splitlines()
    for delimiter in ",;\t":
        table = [
            [cell.strip().lower() for cell in r] for r in csv.reader(lines, delimiter=delimiter)
        ]
        if headers := [index for index, row in enumerate(table) if set(PLOTTED) <= set(row)]:
            break
    else:
        raise ValueError(f"{path} has no header with the columns {', '.join(PLOTTED)}")
    columns: dict[str, list[float]] = {name: [] for name in PLOTTED}
    header, *rows = table[headers[0] :]
    for line, row in enumerate(rows, start=headers[0] + 2):
        cells = dict(zip(header, row, strict=False))
        for name in PLOTTED if any(row) else ():
            try:
                columns[name].append(float(cell := cells.get(name, "")))
            except ValueError:
                raise ValueError(
                    f"{path}, line {line}: {name} must be a number such as 1234.5, got {cell!r}"
                ) from None
    if not columns["step"]:
        raise ValueError(f"{path} has no rows of metrics")
    return columns


PLOTTED = (
    "step",
    "train_loss",
    "val_loss",
    "val_accuracy",
    "averaged_val_loss",
    "averaged_val_accuracy",
)


def plot(paths: list[Path], names: list[str] | None = None) -> Figure:
    """Plot the image examples' CSV files, labelled with `names` or else by their folders."""
    figure, axes = plt.subplots(1, 3, figsize=(13, 4), layout="constrained")
    for index, path in enumerate(paths):
        columns, name = read(path), names[index] if names else path.parent.name
        average = "EMA" if name == "plain" else "averaged_weights"
        width = 2.5 if name == "plain" else 1.5  # without jumps, the two curves coincide
        for axis, metric in zip(axes, PLOTTED[1:], strict=False):
            axis.plot(columns["step"], columns[metric], f"C{index}.-", label=name, lw=width)
            if averaged := columns.get(f"averaged_{metric}"):
                axis.plot(columns["step"], averaged, f"C{index}--", label=f"{name}, {average}")
            axis.set(xlabel="steps", ylabel=metric.replace("val_", "validation ").replace("_", " "))
    axes[2].legend()
    return figure
