"""A preconditioner for mini-batches, which whitens the optimizer's step and may lengthen it.

    r       the optimizer's step on one matrix of weights, without its decoupled weight decay
    L, R    running covariances of the rows and of the columns of the change in r / ‖r‖
    β       the relaxation, between 1 and 4

Each r is replaced by β L^-½ r R^-½, scaled to at most β ‖r‖. Directions in which the steps scatter
are damped, and those with little variance get a larger part of the step.
"""
