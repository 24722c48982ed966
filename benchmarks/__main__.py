"""Run the benchmarks, and write JSON, tables and plots."""

import argparse
import os
import sys
from pathlib import Path

import torch
from threadpoolctl import threadpool_limits

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))

from benchmarks import (
    averaging,
    certified,
    cost,
    fixed_point,
    harm,
    local_sgd,
    noisy,
    noisy_training,
    quasi_newton,
    quasi_newton_cost,
    realistic,
    reporting,
    scaling,
    shards,
    smooth,
    steadiness,
)

SUITES = (
    "noisy",
    "quasi_newton",
    "certified",
    "smooth",
    "fixed_point",
    "harm",
    "averaging",
    "local",
    "cost",
    "steadiness",
    "realistic",
    "shards",
    "scaling",
)
TASKS = [*noisy_training.TASKS, *(name for tasks in harm.SUITES.values() for name in tasks)]
SEEDS = 3


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=SUITES)
    parser.add_argument(
        "--tasks",
        nargs="+",
        choices=TASKS,
        default=TASKS,
        metavar="TASK",
        help="limits the suites on mini-batches, and the harm suite, to some of: "
        + "; ".join(TASKS),
    )
    parser.add_argument(
        "--acceleration-types",
        nargs="+",
        default=steadiness.METHODS,
        help="for the steadiness suite",
    )
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("runs/benchmarks"),
        help="folder for the results, and for the finished baselines that later runs reuse",
    )
    parser.add_argument(
        "--seeds", type=int, help=f"{SEEDS} by default, and {steadiness.SEEDS} for steadiness"
    )
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cpu", help="for the cost suite"
    )
    parser.add_argument(
        "--fashion",
        type=Path,
        default=Path("/usr/share/datasets/fashion-mnist"),
        help="folder of Fashion-MNIST's gzipped IDX files (Debian: dataset-fashion-mnist)",
    )
    parser.add_argument(
        "--cifar",
        type=Path,
        default=Path("data/cifar10"),
        help="folder of {train,test}/<class>/ images",
    )
    parser.add_argument(
        "--nist",
        type=Path,
        default=Path("data/nist-strd"),
        help="folder of the .dat files of NIST's nonlinear regression problems",
    )
    parser.add_argument(
        "--fortunes",
        type=Path,
        default=Path("/usr/share/games/fortunes"),
        help="folder of the texts of the fortune program (Debian: fortunes)",
    )
    args = parser.parse_args()
    if args.seeds is not None and args.seeds < 1:
        parser.error(f"--seeds must be at least 1, but is {args.seeds}")

    torch.set_num_threads(1)
    threadpool_limits(1)
    args.output.mkdir(parents=True, exist_ok=True)
    seeds, many_seeds = (
        range(args.first_seed, args.first_seed + (args.seeds or default))
        for default in (SEEDS, steadiness.SEEDS)
    )
    roots = {name: getattr(args, name) for name in ("fashion", "cifar", "nist", "fortunes")}
    roots |= {"text": Path(), "synthetic": Path()}  # these need no files
    for name in [name for name, root in roots.items() if not root.is_dir()]:
        print(f"Leaving out what needs {name}: {roots.pop(name)} is not a folder (see --{name}).")
    suites = {
        "smooth": lambda: smooth.run(args.output, seeds, args.workers),
        "fixed_point": fixed_point.run,
        "quasi_newton": lambda: quasi_newton.run(args.output, seeds, args.workers),
        "harm": lambda: harm.run(seeds, args.workers, args.tasks),
        "noisy": lambda: noisy.run(args.output, seeds, args.workers, roots, args.tasks),
        "realistic": lambda: realistic.run(args.output, seeds, args.workers, roots, args.tasks),
        "shards": lambda: shards.run(args.output, seeds, args.workers, roots, args.tasks),
        "scaling": scaling.run,
        "steadiness": lambda: steadiness.run(
            args.output, many_seeds, args.workers, roots, args.tasks, args.acceleration_types
        ),
        "averaging": lambda: averaging.run(seeds, args.workers, roots, args.tasks),
        "certified": lambda: certified.run(args.nist, args.workers) if "nist" in roots else {},
        "local": lambda: local_sgd.run(seeds, args.fashion) if "fashion" in roots else {},
        "cost": lambda: cost.run(args.device) | quasi_newton_cost.run(),
    }
    for name in args.suites:
        reporting.write(args.output, name, suites[name]())


if __name__ == "__main__":
    main()
