"""The implementation of `lrkit.convert`, in three stages.

1. A module in `sources` samples the learning rate of every step from another library's object,
   with the help of `scheduler_replay` or `configuration`. Add a new library or trainer there.
2. `piecewise` builds a `Schedule` from the samples, out of the segments that `matching` identifies.
3. `comparison` checks that schedule against every sample.
"""
