"""Parameter groups that move too little to have a say in the solve.

The coefficients do not suit such a group, so a jump can magnify its noise.
"""

import numpy as np

from aadl_dist.distributed.collectives import Array
from aadl_dist.distributed.exchange import Exchange
from aadl_dist.methods.anderson.history import History
from aadl_dist.methods.anderson.window import Window

SMALL_SHARE = 1e-2  # of the squared residual
TOLERATED_GROWTH = 1.5  # likewise squared


@np.errstate(all="ignore")
def misled_groups(history: History, jump: Array, groups: int, ranks: Exchange) -> set[int]:
    """Return the small groups whose own history predicts that the jump raises their residual."""
    count = (len(jump) + 1) // 2
    weights, mine = jump[count:].copy(), []
    weights[-1] += jump[:count].any()  # a jump along the residual is much like the newest move
    for group in range(groups):
        window = Window(history.gram(ranks, group), count)
        predicted = window.newest + weights @ np.diff(window.residuals, axis=0)
        mine += [window.norm(window.newest) ** 2, window.norm(predicted) ** 2]
    now, after = ranks.all_gather(mine).sum(0).reshape(groups, 2).T
    growth = TOLERATED_GROWTH * max(after.sum() / now.sum(), 1)
    return set(np.flatnonzero((now < SMALL_SHARE * now.sum()) & (after > growth * now)).tolist())
