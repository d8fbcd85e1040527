"""Read the learning rate and the loss from a training log of any common format.

`read` works in four stages:

1. `loading` parses the file into a `FieldTable`, with one of the modules in `formats`.
2. `field_selection` chooses the learning rate and loss fields, by the rules in `field_names`.
3. `step_axis` maps rows to steps or epochs, with `counters` and `counter_repairs`.
4. `run_splitting` separates the runs in the file and drops the rows that a resume repeated.
"""

from lrkit.logs.log import Log, Series
from lrkit.logs.reading import read

__all__ = ["Log", "Series", "read"]
