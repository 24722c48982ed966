"""Running jobs in parallel, and writing what they found."""

import json
import multiprocessing
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import median
from typing import Any

Row = dict[str, Any]
HALF_DECADES = [round(factor * 10.0**power, 6) for power in range(-4, 2) for factor in (1, 3)]


def walk(grid: Sequence[float], start: float, badness: Callable[[float], Any]) -> float:
    """Go along the grid while a neighbour does better."""
    index, earlier = grid.index(start), None
    while index != earlier:
        near = (i for i in (index, index - 1, index + 1) if 0 <= i < len(grid))
        earlier, index = index, min(near, key=lambda i: badness(grid[i]))
    return grid[index]


def percent(ratios: list[float]) -> str:
    middle, low, high = (100 * (pick(ratios) - 1) for pick in (median, min, max))
    return f"{middle:+.1f}% ({low:+.1f} to {high:+.1f})" if high < 1000 else "diverges"


def in_parallel(
    function: Callable[..., Any], jobs: Sequence[tuple[Any, ...]], workers: int
) -> dict[Any, Any]:
    """Each job's result, by its arguments."""
    with multiprocessing.get_context("fork").Pool(workers) as pool:
        return dict(zip(jobs, pool.starmap(function, jobs, chunksize=1), strict=True))


def table(rows: Sequence[Row]) -> str:
    """Format rows as Markdown. A cell is empty where a row lacks its column."""

    def line(cells: Iterable[Any]) -> str:
        return (
            "| " + " | ".join(f"{c:.3g}" if isinstance(c, float) else str(c) for c in cells) + " |"
        )

    columns = dict.fromkeys(column for row in rows for column in row)
    body = (line(row.get(column, "") for column in columns) for row in rows)
    return "\n".join([line(columns), line("---" for _ in columns), *body])


def write(folder: Path, suite: str, tables: dict[str, list[Row]]) -> None:
    """Write and print a suite's tables. If all are empty, earlier results are left as they are."""
    if not any(tables.values()):
        print(f"The {suite} suite had nothing to run.")
        return
    (folder / f"{suite}.json").write_text(json.dumps(tables, indent=1))
    text = "\n".join(f"## {title}\n\n{table(rows)}\n" for title, rows in tables.items() if rows)
    (folder / f"{suite}.md").write_text(text)
    print(text, flush=True)
