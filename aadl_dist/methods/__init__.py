"""The mathematics. `presets.py` lists what each `acceleration_type` is made of."""
