"""Imputation of the NaNs in a matrix of features, as for the missing cells of a table."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lrkit.data.context import truncate_names
from lrkit.data.dataset import Dataset, Examples
from lrkit.data.labels import build_dataset, check_finite, check_inputs_vary
from lrkit.errors import InputError


def build_imputed_dataset(
    source: str, train: Examples, test: Examples | None, class_names: Sequence[str]
) -> Dataset:
    """Build a dataset in which each NaN is the median of its column in the training split.

    The arguments are those of `build_dataset`. The features are named x0, x1 and so on.

    Raises:
        InputError: The examples are invalid, or a column has no value in the training split.
    """
    splits = [train] if test is None else [train, test]
    if splits[-1].x.shape[1:] != train.x.shape[1:]:
        return build_dataset(source, "table", train, test, class_names)  # reports the shapes
    matrix = np.concatenate([examples.x for examples in splits])
    labels = np.concatenate([examples.y for examples in splits])
    # The rows are split as indices, because only the training split may determine the medians.
    index_splits = Examples(np.arange(len(labels)), labels).split_at(len(train.y))
    index_dataset = build_dataset(source, "table", *index_splits, class_names)
    train_rows = index_dataset.train.x
    is_missing = np.isnan(matrix)
    for column_index in np.flatnonzero(is_missing[train_rows].all(0)):
        raise InputError(
            f"{source}: column {column_index} of the inputs has only missing values in the "
            "training split. Remove it."
        )
    medians = np.nanmedian(matrix[train_rows], axis=0)
    matrix = np.where(is_missing, medians, matrix)
    check_finite(source, "input", matrix)
    features = [f"x{index}" for index in range(matrix.shape[1])]
    imputed_names = [features[index] for index in np.flatnonzero(is_missing.any(0))]
    dataset = replace(
        index_dataset,
        train=Examples(matrix[train_rows], index_dataset.train.y),
        test=Examples(matrix[index_dataset.test.x], index_dataset.test.y),
        features=features,
        encoding={"fill_values": dict(zip(features, medians.tolist(), strict=True))},
        imputed={
            "cells": int(is_missing.sum()),
            "column_count": len(imputed_names),
            "columns": truncate_names(imputed_names),
        },
    )
    check_inputs_vary(source, dataset)
    return dataset
