"""Our state inside the optimizer's `state_dict`. See docs/checkpoints.md."""
