"""The `audit` function."""

from os import PathLike

from lrkit.audit.comparison import compare_with_expected
from lrkit.audit.expected_peak import fill_expected_peak
from lrkit.audit.expected_schedule import align_expected_schedule, estimate_run_length
from lrkit.audit.loss_faults import detect_divergence, is_loss_stagnant
from lrkit.audit.lr_faults import detect_faults
from lrkit.audit.result import Audit
from lrkit.audit.zero_lr import remove_zero_runs
from lrkit.identification.alignment import AlignedSchedule
from lrkit.identification.construction import Reconstruction, reconstruct_schedule
from lrkit.identification.filters import remove_outliers
from lrkit.identification.identify import identify_schedule
from lrkit.identification.result import ScheduleFit
from lrkit.identification.samples import Samples
from lrkit.logs import Log, read
from lrkit.schedule import Schedule, ScheduleLike, parse

_STAGNANT_LOSS_ADVICE = (
    "The schedule has no fault, but the loss did not decrease, and another schedule will not fix "
    "that. Check the data and the model: inspect the labels and the inputs, and try to overfit "
    "one batch."
)


def audit(
    log: Log | str | PathLike[str],
    expect: ScheduleLike | None = None,
    *,
    running: bool = False,
    steps: int | None = None,
    epochs: float | None = None,
    steps_per_epoch: float | None = None,
    tokens_per_step: float | None = None,
) -> Audit:
    """Identify the schedule that a run followed, and report its faults.

    Args:
        log: The path of a log, or the result of `lrkit.logs.read`.
        expect: The expected schedule, as a `Schedule`, text or a mapping. If it has no peak, it
            gets the peak of the log, so only its shape is checked. For a run of lrkit, the default
            is the recorded schedule.
        running: Whether the run is still in progress, so that an early end is not a fault.
        steps: The length of the run, if `expect` has no total. By default, that of the log.
        epochs: The same length in epochs.
        steps_per_epoch: Converts lengths or log positions in epochs. By default, that of the log.
        tokens_per_step: Converts lengths in tokens.

    Returns:
        The identified schedule, the faults and notes on what the log cannot determine.

    Raises:
        InputError: If the log cannot be read, or `expect` is invalid or cannot be bound.
    """
    expected_schedule = None if expect is None else parse(expect)
    log = log if isinstance(log, Log) else read(log)
    recorded_schedule = parse(log.schedule) if log.schedule else None
    expected_schedule = expected_schedule or recorded_schedule
    may_end_early = running or log.running or log.diverged

    samples = Samples.from_log(log)
    fitted_samples = remove_outliers(remove_zero_runs(samples))
    fit = identify_schedule(fitted_samples, log)
    reconstruction = reconstruct_schedule(fit, fitted_samples, log)
    notes = _collect_notes(log, fit, reconstruction, recorded_schedule)

    expected = None
    if expected_schedule is not None:
        expected = align_expected_schedule(
            expected_schedule,
            log,
            log.total or estimate_run_length(samples, fit, may_end_early),
            steps=steps,
            epochs=epochs,
            steps_per_epoch=steps_per_epoch,
            tokens_per_step=tokens_per_step,
        )
    if expected is not None and not expected.schedule.has_peak:
        expected = fill_expected_peak(expected, fitted_samples, fit.peak) if fit.peak else None
        notes.append(_describe_omitted_peak(expected))

    if expected is None:
        faults = detect_faults(samples, fit, log, may_end_early)
    else:
        faults = compare_with_expected(samples, fit, log, expected, may_end_early)
    faults += detect_divergence(log, samples)

    is_stagnant = not faults and not fit.ends_in_warmup and log.loss and is_loss_stagnant(log.loss)
    return Audit(
        log=log,
        fit=fit,
        fitted=reconstruction.aligned,
        error=reconstruction.error,
        expected=expected,
        faults=tuple(faults),
        advice=_STAGNANT_LOSS_ADVICE if is_stagnant else None,
        notes=tuple(notes),
    )


def _describe_omitted_peak(expected: AlignedSchedule | None) -> str:
    """Return the note for an expected schedule whose peak was taken from the log, if it has one."""
    if expected is None:
        return "`expect` has no peak and every logged learning rate is 0, so it is not compared."
    return (
        f"`expect` has no peak, so it gets the peak of the log, {expected.schedule.peak:.4g}, and "
        "only its shape is checked."
    )


def _collect_notes(
    log: Log, fit: ScheduleFit, reconstruction: Reconstruction, recorded_schedule: Schedule | None
) -> list[str]:
    """Return the notes of the log reader, followed by the limitations of the fit."""
    notes = [*log.notes, *fit.caveats]
    if fit.alternative_shapes:
        notes.append(f"The printed digits also match: {', '.join(fit.alternative_shapes)}.")
    nearest_candidate = reconstruction.nearest_candidate
    if nearest_candidate:
        notes.append(
            f"The nearest single constructor, within {nearest_candidate.error:.0%} of the peak, is "
            f"{nearest_candidate.aligned.schedule}."
        )
    total_steps = recorded_schedule.total if recorded_schedule else None
    if total_steps and len(log.rates) < total_steps:
        notes.append(f"The run has completed {len(log.rates):,} of its {total_steps:,} steps.")
    return notes
