"""The formatting of a metric's value."""

#: Below this magnitude, a metric is shown with significant digits instead of fixed decimals.
_MIN_FIXED_POINT_VALUE = 0.01


def format_metric(value: float | None, std: float | None = None, metric: str = "") -> str:
    """Format a metric for a table.

    Args:
        value: The value, or None for a dash.
        std: A standard deviation to append.
        metric: The name of the metric. A percentage gets two decimals.
    """
    if value is None:
        return "–"
    if metric.endswith("%"):
        format_spec = ".2f"
    elif abs(value) < _MIN_FIXED_POINT_VALUE:
        format_spec = ".4g"
    else:
        format_spec = ".4f"
    if std is None:
        return f"{value:{format_spec}}"
    return f"{value:{format_spec}} ± {std:{format_spec}}"
