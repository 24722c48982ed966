"""For mini-batches: the optimizer's own step, whitened, and lengthened while that helps.

    r       the optimizer's step on one matrix of weights, without its decoupled weight decay
    L, R    running covariances of the rows and of the columns of the change in r / ‖r‖
    β       the relaxation, between 1 and 4

Each r is replaced by β L^-½ r R^-½, scaled to at most β ‖r‖. Directions in which the steps scatter
are damped, and the length that they took goes to the quiet ones.
"""
