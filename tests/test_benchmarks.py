"""The metric that the published figures rest on."""

import numpy as np

from benchmarks.smooth import Curve, speed_up


def curve(*losses):
    return Curve(np.array(losses), 0.5 * np.arange(1, len(losses) + 1))


def test_speed_up_counts_steps_to_the_plain_runs_best_loss():
    plain = curve(8.0, 4.0, 2.0, 1.0005, 1.0, 1.0)
    assert speed_up(plain, curve(8.0, 1.0, 0.5, 0.2, 0.1, 0.1)) == 4 / 2
    assert speed_up(plain, curve(8.0, 6.0, 3.0, np.nan, np.nan, np.nan)) == 3 / 6
