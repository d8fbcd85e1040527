"""The output of `lrkit predict`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from lrkit.array_types import FloatArray
from lrkit.predict import Forecast, Law
from lrkit.predict.logged_runs import LoggedRun, LoggedRuns
from lrkit.report.blocks import Block, Chart, Heading, Paragraph, Series, Table

_SECTION_TITLES = {
    "schedules": "Requested schedules, best first",
    "best_decay": "Best decay of each shape, best first",
    "cooldowns": "Cooldowns from the end of the last run",
}
_MEMORIZATION_NOTE = (
    "The loss decreases steeply, so the intervals are wide, and it may end far below the "
    "prediction. If the model memorizes its data, a lower loss need not mean a better model."
)
#: Repeated runs of a language model differ by about this fraction of the loss.
_TIE_TOLERANCE = 5e-4
_MAX_BINS_PER_RUN = 40
_POINTS_PER_CURVE = 200
#: Charts omit these initial fractions of a run, where the high loss would compress the y axis.
_OMITTED_LOG_FRACTION = 0.1
_OMITTED_FORECAST_FRACTION = 0.25


@dataclass(frozen=True)
class PredictionReport:
    """A fitted law and its forecasts.

    Attributes:
        logged_runs: The runs to which `law` was fitted.
        law: The fitted law.
        forecasts: The forecasts of each requested section: schedules, best_decay or cooldowns.
        level: The nominal coverage of the intervals.
    """

    logged_runs: LoggedRuns
    law: Law
    forecasts: Mapping[str, Sequence[Forecast]]
    level: float

    @property
    def notes(self) -> list[str]:
        if self.law.logarithmic:
            return [*self.logged_runs.notes, _MEMORIZATION_NOTE]
        return self.logged_runs.notes

    def to_json(self) -> dict[str, Any]:
        """Return the object that `--json` prints."""
        sections = {name: _serialize_forecasts(values) for name, values in self.forecasts.items()}
        return {
            "schedules": [],
            **sections,
            "level": self.level,
            "loss_field": self.logged_runs.loss_field,
            "law": self.law.parameters,
            "logarithmic": self.law.logarithmic,
            "notes": self.notes,
        }

    def build_blocks(self) -> Iterator[Block]:
        """Yield the fit and the notes, then a chart and a table for each section."""
        yield from self._build_fit_blocks()
        yield from (Paragraph(note, "warning") for note in self.notes)
        for section, forecasts in self.forecasts.items():
            ranked_forecasts = sorted(forecasts, key=lambda forecast: forecast.final_loss)
            # Cooldowns stay in the order of their lengths.
            listed_forecasts = forecasts if section == "cooldowns" else ranked_forecasts
            curves = [
                self._build_forecast_series(f"#{index + 1}", forecast, color=index)
                for index, forecast in enumerate(listed_forecasts)
            ]
            yield Heading(_SECTION_TITLES[section])
            yield self._build_chart(curves)
            yield _build_forecast_table(listed_forecasts, ranked_forecasts[0], self.level)
            yield Paragraph(f"Lowest: {ranked_forecasts[0].schedule}", "good")

    def build_overview_chart(self) -> Chart:
        """Chart the logged runs, and every forecast with an error bar at its final loss."""
        series = [
            Series(name, *_bin_losses(run), "dots") for name, run in self.logged_runs.runs.items()
        ]
        all_forecasts = chain.from_iterable(self.forecasts.values())
        for color, forecast in enumerate(all_forecasts, start=len(series)):
            last_step = forecast.schedule.timeline.stop
            series.append(self._build_forecast_series(str(forecast.schedule), forecast, color))
            series.append(Series("", [last_step, last_step], forecast.interval, "line+dots", color))
        return self._build_chart(series)

    @property
    def _loss_label(self) -> str:
        loss_field = self.logged_runs.loss_field
        return "training loss" if loss_field == "loss" else loss_field

    def _build_fit_blocks(self) -> Iterator[Block]:
        rows = []
        series = []
        for color, (name, run) in enumerate(self.logged_runs.runs.items()):
            steps, losses = _bin_losses(run)
            fitted_losses = self.law(run.schedule, steps)
            mae = np.abs(fitted_losses - losses).mean()
            rows.append([name, f"{run.steps[-1]:,}", f"{len(run.steps):,}", f"{mae:.4f}"])
            series.append(Series(name, steps, losses, "dots", color))
            series.append(Series("", steps, fitted_losses, "line", color))
        yield Heading(f"Law fitted to {self._loss_label}")
        yield self._build_chart(series)
        yield Table(["run", "last step", "points", "MAE"], rows)

    def _build_forecast_series(self, label: str, forecast: Forecast, color: int) -> Series:
        last_step = forecast.schedule.timeline.stop
        first_step = _OMITTED_FORECAST_FRACTION * last_step
        steps = np.linspace(first_step, last_step, _POINTS_PER_CURVE).round()
        return Series(label, steps, self.law(forecast.schedule, steps), color=color)

    def _build_chart(self, series: Sequence[Series]) -> Chart:
        return Chart("step", self._loss_label, series, log_y=self.law.logarithmic)


def _bin_losses(run: LoggedRun) -> tuple[FloatArray, FloatArray]:
    """Return the mean step and the mean loss of each bin of the charted part of `run`."""
    is_charted = np.isfinite(run.losses) & (run.steps >= _OMITTED_LOG_FRACTION * run.steps[-1])
    indices = np.flatnonzero(is_charted)
    bins = np.array_split(indices, min(len(indices), _MAX_BINS_PER_RUN))
    mean_steps = np.array([run.steps[bin_indices].mean() for bin_indices in bins])
    mean_losses = np.array([run.losses[bin_indices].mean() for bin_indices in bins])
    return mean_steps.round(), mean_losses


def _build_forecast_table(
    forecasts: Sequence[Forecast], best_forecast: Forecast, level: float
) -> Table:
    rows = []
    for number, forecast in enumerate(forecasts, start=1):
        low, high = forecast.interval
        rows.append(
            [
                str(number),
                f"{forecast.final_loss:.4f}",
                f"{low:.4f} to {high:.4f}",
                _format_loss_difference(forecast, best_forecast),
                str(forecast.schedule),
            ]
        )
    return Table(["#", "final loss", f"{100 * level:g}% interval", "Δ loss", "schedule"], rows)


def _format_loss_difference(forecast: Forecast, best_forecast: Forecast) -> str:
    if forecast is best_forecast:
        return "0"
    difference = forecast.final_loss - best_forecast.final_loss
    is_tie = 0 < difference < _TIE_TOLERANCE * abs(forecast.final_loss)
    return f"+{difference:.4f} (tie)" if is_tie else f"+{difference:.4f}"


def _serialize_forecasts(forecasts: Sequence[Forecast]) -> list[dict[str, Any]]:
    return [
        {
            "schedule": str(forecast.schedule),
            "final_loss": forecast.final_loss,
            "interval": forecast.interval,
            "rank": 1
            + sum(other_forecast.final_loss < forecast.final_loss for other_forecast in forecasts),
        }
        for forecast in forecasts
    ]
