"""The command line."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

METHODS = (
    "auto",
    "preconditioned",
    "quasi_newton",
    "outer_nesterov",
    "anderson",
    "anderson_normal_equation",
    "identity",
)
DEFAULT_METHOD = "auto"

# The options of `accelerate` that are flags, each with its arguments for argparse.
ACCELERATION_FLAGS: dict[str, dict[str, Any]] = {
    "acceleration_type": {
        "type": str.lower,
        "choices": METHODS,
        "metavar": "METHOD",
        "help": f"one of %(choices)s; by default {DEFAULT_METHOD}, or that of the resumed run",
    },
    "precondition": {
        "action": argparse.BooleanOptionalAction,
        "help": "whether to precondition the optimizer's steps on mini-batches",
    },
    "relaxation": {"type": float, "help": "Anderson's mixing parameter; auto scales jumps by it"},
    "wait_iterations": {"type": int, "help": "plain steps before acceleration begins"},
    "history_depth": {"type": int, "help": "iterates that Anderson acceleration keeps"},
    "store_each_nth": {"type": int, "help": "steps between stored iterates"},
    "frequency": {"type": int, "help": "steps between attempts to extrapolate"},
    "reg_acc": {"type": float, "help": "Tikhonov weight in Anderson's least-squares problem"},
    "sync_frequency": {"type": int, "help": "ranks communicate at every k-th attempt"},
    "history_device": {"help": "where the history is kept, such as cpu"},
    "history_dtype": {
        "choices": ["bfloat16", "float32", "float64"],
        "help": "precision of the stored differences",
    },
    "outer_lr": {"type": float, "help": "learning rate of outer_nesterov's outer step"},
    "outer_momentum": {"type": float, "help": "momentum of outer_nesterov's outer step"},
    "average": {"action": "store_true", "help": "replace noisy weights by their moving average"},
}
# The plain run under local SGD shares these, so that it averages its replicas at the same steps.
AVERAGING_OPTIONS = (
    "local_sgd",
    "wait_iterations",
    "store_each_nth",
    "frequency",
    "sync_frequency",
    "history_device",
)
ACCELERATION_HELP = """\
A flag that you leave out takes the library's default.

--head-only --acceleration-type quasi_newton
    fits the head by a quasi-Newton method, which ignores --lr and --schedule
    once it takes over. Its averaged weights are its last accepted point. It
    refuses --layout local, --store-each-nth and --average.
--layout local --acceleration-type outer_nesterov
    is DiLoCo. --outer-lr and --outer-momentum set its outer step. They and
    --precondition do not reach the plain run of --compare.
"""


class HelpFormatter(argparse.ArgumentDefaultsHelpFormatter, argparse.RawDescriptionHelpFormatter):
    """Shows defaults, and breaks no line in the middle of a flag."""


def parse(description: str | None, **defaults: Any) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=HelpFormatter)
    add = parser.add_argument_group("data and model").add_argument
    add("--data", type=Path, help="the data set's folder")
    add("--subset", type=at_least(1), help="use this many images of each split")
    add("--model", help="'small', or any torchvision classifier")
    add("--weights", help="start from torchvision's weights of this name, such as DEFAULT")
    add("--image-size", type=at_least(16), help="side of the crop")
    add("--head-only", action="store_true", help="fit the last layer on fixed features, full batch")
    add("--workers", type=at_least(0), default=2, help="data loader processes per rank")

    add = parser.add_argument_group("training").add_argument
    add(
        "--layout",
        choices=["ddp", "zero", "fsdp", "hsdp", "local"],
        default="ddp",
        help="how ranks share the work",
    )
    add("--shard-size", type=at_least(1), help="ranks per HSDP replica; by default those of a node")
    add("--optimizer", choices=["sgd", "adam", "adamw"], default="sgd", help="from torch.optim")
    add("--lr", type=at_least(0.0), default=0.1, help="peak learning rate")
    add("--momentum", type=at_least(0.0), default=0.9, help="SGD's momentum or Adam's first beta")
    add("--weight-decay", type=at_least(0.0), help="weight decay of all parameters")
    add(
        "--schedule",
        choices=["cosine", "step", "constant"],
        help="decay of the learning rate; step divides it by 10 after each third of the run",
    )
    add("--warm-up", type=at_least(0), default=0, help="steps of linear warm-up")
    add("--epochs", type=at_least(1), help="the length of the schedule")
    add("--max-steps", type=at_least(1), help="stop early, with a checkpoint")
    add("--batch-size", type=at_least(1), help="images per step, over all ranks")
    add("--accumulate", type=at_least(1), default=1, help="split each step into this many passes")
    add("--amp", choices=["off", "bfloat16", "float16"], default="off", help="mixed precision")
    add("--seed", type=at_least(0), default=0, help="seed of the weights, order and crops")

    add = parser.add_argument_group("output").add_argument
    # --out is spelt out because --outer-lr makes that abbreviation ambiguous.
    add("--output", "--out", type=Path, help="folder for metrics, checkpoints and the plot")
    add(
        "--eval-every",
        type=at_least(1),
        help="steps between validations and checkpoints; by default an epoch",
    )
    add("--resume", action="store_true", help="continue from the output's checkpoint, if any")
    add("--compare", action="store_true", help="also train plain from the same seed, and plot both")
    add("--ema-decay", type=at_least(0.0), default=0.995, help="decay of the plain run's EMA")
    add("--timeout", type=at_least(0.1), default=30.0, help="minutes that a collective may take")

    add = parser.add_argument_group(
        "acceleration (see docs/options.md)", ACCELERATION_HELP
    ).add_argument
    for name, arguments in ACCELERATION_FLAGS.items():
        add(spelled(name), default=argparse.SUPPRESS, **arguments)
    parser.set_defaults(**defaults)
    return parser.parse_args()


def spelled(name: str) -> str:
    """Return the flag as it is typed, such as --batch-size for batch_size."""
    return f"--{name.replace('_', '-')}"


def acceleration_options(flags: argparse.Namespace) -> dict[str, Any]:
    """Return the options for `accelerate` that were typed, so that its own defaults apply."""
    options = {name: getattr(flags, name) for name in ACCELERATION_FLAGS if name in flags}
    if "history_dtype" in flags:
        options["history_dtype"] = getattr(torch, flags.history_dtype)
    return options | {"local_sgd": flags.layout == "local"}


def plain_options(flags: argparse.Namespace) -> dict[str, Any]:
    """Return the options of the plain run under local SGD, which only averages the replicas."""
    options = {k: v for k, v in acceleration_options(flags).items() if k in AVERAGING_OPTIONS}
    return options | {"acceleration_type": "identity"}


def at_least(least: float) -> Callable[[str], float]:
    """Return an argparse type for finite numbers of the type of `least`, and no smaller."""

    def number(text: str) -> float:
        value = type(least)(text)
        if not least <= value < math.inf:
            raise argparse.ArgumentTypeError(f"must be at least {least}, got {text}")
        return value

    return number
