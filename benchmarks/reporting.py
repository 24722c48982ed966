"""Running jobs in parallel, and writing what they found."""

import json
import multiprocessing
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

Row = dict[str, Any]


def in_parallel(
    function: Callable[..., Any], jobs: Sequence[tuple[Any, ...]], workers: int
) -> dict[Any, Any]:
    """Each job's result, by its arguments."""
    with multiprocessing.get_context("fork").Pool(workers) as pool:
        return dict(zip(jobs, pool.starmap(function, jobs, chunksize=1), strict=True))


def table(rows: Sequence[Row]) -> str:
    def line(cells: Iterable[Any]) -> str:
        return (
            "| " + " | ".join(f"{c:.3g}" if isinstance(c, float) else str(c) for c in cells) + " |"
        )

    return "\n".join(
        [line(rows[0]), line("---" for _ in rows[0]), *(line(r.values()) for r in rows)]
    )


def write(folder: Path, suite: str, tables: dict[str, list[Row]]) -> None:
    (folder / f"{suite}.json").write_text(json.dumps(tables, indent=1))
    text = "\n".join(f"## {title}\n\n{table(rows)}\n" for title, rows in tables.items() if rows)
    (folder / f"{suite}.md").write_text(text)
    print(text, flush=True)
