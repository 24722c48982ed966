"""The types that extrapolate from a history of strides. `base` has their step."""
