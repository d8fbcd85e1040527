"""Many training runs: comparisons, the learning-rate search, ensembles and the paper's presets."""
