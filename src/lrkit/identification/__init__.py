"""Identification of the `Schedule` that produces a sequence of learning rates.

`identify.identify_schedule` turns the `samples.Samples` of a log into a `result.ScheduleFit`. It
locates jumps and rises (`features`), selects a shape (`shapes`) and fits its curve (`fitting`).
`construction` then builds the `Schedule`, and `alignment` evaluates one on the log's axis.

`rounding` and `polyline` depend only on NumPy, and the converters use them too.
"""
