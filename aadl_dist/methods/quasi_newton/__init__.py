"""A BFGS method for deterministic losses. `method` has the step, and `solver` its decisions.

x₀, g₀   the accepted point, and the gradient there
d, α     the direction and the step length: the next trial point is x₀ + α d
s, y     a pair: a displacement, and the gradient's change over it
H        the inverse Hessian, so that d = -H g₀
"""
