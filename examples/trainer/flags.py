"""The command line."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

ACCELERATION_FLAGS: dict[str, Callable[[str], Any]] = {
    "acceleration_type": str,
    "relaxation": float,
    "wait_iterations": int,
    "history_depth": int,
    "store_each_nth": int,
    "frequency": int,
    "reg_acc": float,
    "sync_frequency": int,
    "history_device": str,
    "outer_lr": float,
    "outer_momentum": float,
}
# Flags that only the types that jump have a use for.
JUMPING_FLAGS = ("relaxation", "history_depth", "reg_acc", "average")
ACCELERATION_HELP = """\
--acceleration-type
    is preconditioned unless you type it. With --head-only, --layout local or
    an option of the jumps it is auto. A resumed run keeps its own.
--head-only --acceleration-type quasi_newton
    fits the head by a quasi-Newton method, which ignores --lr and --schedule
    once it takes over. Its averaged weights are its last accepted point. It
    refuses --layout local, --store-each-nth and --average.
--layout local --acceleration-type outer_nesterov
    is DiLoCo. --outer-lr and --outer-momentum set its outer step, and do not
    reach the plain run of --compare.
"""


class _Help(argparse.ArgumentDefaultsHelpFormatter, argparse.RawDescriptionHelpFormatter):
    """Shows defaults, and breaks no line in the middle of a flag."""


def parse(description: str | None, **defaults: Any) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=_Help)
    add = parser.add_argument_group("data and model").add_argument
    add("--data", type=Path, help="the data set's folder")
    add("--subset", type=_at_least(1), help="use this many images of each split")
    add("--model", help="'small', or any torchvision classifier")
    add("--weights", help="start from torchvision's weights of this name, such as DEFAULT")
    add("--image-size", type=_at_least(16), help="side of the crop")
    add("--head-only", action="store_true", help="fit the last layer on fixed features, full batch")
    add("--workers", type=_at_least(0), default=2, help="data loader processes per rank")

    add = parser.add_argument_group("training").add_argument
    add(
        "--layout",
        choices=["ddp", "zero", "fsdp", "hsdp", "local"],
        default="ddp",
        help="how ranks share the work",
    )
    add(
        "--shard-size", type=_at_least(1), help="ranks per HSDP replica; by default those of a node"
    )
    add("--optimizer", choices=["sgd", "adam", "adamw"], default="sgd", help="from torch.optim")
    add("--lr", type=_at_least(0.0), default=0.1, help="peak learning rate")
    add("--momentum", type=_at_least(0.0), default=0.9, help="SGD's momentum or Adam's first beta")
    add("--weight-decay", type=_at_least(0.0), help="on all parameters")
    add("--schedule", choices=["cosine", "step", "constant"], help="step: a tenth at each third")
    add("--warm-up", type=_at_least(0), default=0, help="steps")
    add("--epochs", type=_at_least(1), help="the length of the schedule")
    add("--max-steps", type=_at_least(1), help="stop early, with a checkpoint")
    add("--batch-size", type=_at_least(1), help="images per step, over all ranks")
    add("--accumulate", type=_at_least(1), default=1, help="split each step into this many passes")
    add("--amp", choices=["off", "bfloat16", "float16"], default="off", help="mixed precision")
    add("--seed", type=_at_least(0), default=0, help="of the weights, the order and the crops")

    add = parser.add_argument_group("output").add_argument
    # --out is spelt out because --outer-lr makes that abbreviation ambiguous.
    add("--output", "--out", type=Path, help="folder for metrics, checkpoints and the plot")
    add(
        "--eval-every",
        type=_at_least(1),
        help="steps between validations and checkpoints; by default an epoch",
    )
    add("--resume", action="store_true", help="continue from the output's checkpoint, if any")
    add("--compare", action="store_true", help="also train plain from the same seed, and plot both")
    add("--ema-decay", type=_at_least(0.0), default=0.995, help="of the plain run's EMA")
    add("--timeout", type=_at_least(0.1), default=30.0, help="minutes that a collective may take")

    add = parser.add_argument_group(
        "acceleration (see docs/options.md)", ACCELERATION_HELP
    ).add_argument
    for name, kind in ACCELERATION_FLAGS.items():
        add(f"--{name.replace('_', '-')}", type=kind, default=argparse.SUPPRESS)
    add("--average", action="store_true", default=argparse.SUPPRESS)
    add("--history-dtype", choices=["bfloat16", "float32", "float64"], default=argparse.SUPPRESS)
    parser.set_defaults(**defaults)
    return parser.parse_args()


def default_type(flags: argparse.Namespace) -> str:
    is_ordinary = not flags.head_only and flags.layout != "local"
    return (
        "preconditioned" if is_ordinary and not any(f in flags for f in JUMPING_FLAGS) else "auto"
    )


def acceleration_options(flags: argparse.Namespace) -> dict[str, Any]:
    """Only what was typed, so that the library's defaults apply."""
    options = {
        name: getattr(flags, name) for name in (*ACCELERATION_FLAGS, "average") if name in flags
    }
    if "history_dtype" in flags:
        options["history_dtype"] = getattr(torch, flags.history_dtype)
    return options | {"local_sgd": flags.layout == "local"}


def plain_options(flags: argparse.Namespace) -> dict[str, Any]:
    """For the plain run under local SGD: the same averaging of the replicas, and nothing else."""
    options = {k: v for k, v in acceleration_options(flags).items() if not k.startswith("outer_")}
    return options | {"acceleration_type": "identity", "average": False}


def _at_least(least: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        value = type(least)(text)
        if not least <= value < math.inf:
            raise argparse.ArgumentTypeError(f"must be at least {least}, got {text}")
        return value

    return number
