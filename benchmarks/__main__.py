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
    harm,
    local_sgd,
    noisy,
    quasi_newton,
    quasi_newton_cost,
    reporting,
    smooth,
)

SUITES = ("noisy", "quasi_newton", "certified", "smooth", "harm", "averaging", "local", "cost")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=SUITES)
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--seeds", type=int, default=3)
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
    args = parser.parse_args()

    torch.set_num_threads(1)
    threadpool_limits(1)
    args.output.mkdir(parents=True, exist_ok=True)
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    roots = {"fashion": args.fashion, "cifar": args.cifar, "nist": args.nist, "text": Path()}
    for name in [name for name, root in roots.items() if not root.is_dir()]:
        print(f"Leaving out what needs {name}: {roots.pop(name)} is not a folder (see --{name}).")
    suites = {
        "smooth": lambda: smooth.run(args.output, seeds, args.workers),
        "quasi_newton": lambda: quasi_newton.run(args.output, seeds, args.workers),
        "harm": lambda: harm.run(args.output, seeds, args.workers),
        "noisy": lambda: noisy.run(seeds, args.workers, roots),
        "averaging": lambda: averaging.run(seeds, args.workers, roots),
        "certified": lambda: certified.run(args.nist, args.workers) if "nist" in roots else {},
        "local": lambda: local_sgd.run(seeds, args.fashion) if "fashion" in roots else {},
        "cost": lambda: cost.run(args.device) | quasi_newton_cost.run(),
    }
    for name in args.suites:
        reporting.write(args.output, name, suites[name]())


if __name__ == "__main__":
    main()
