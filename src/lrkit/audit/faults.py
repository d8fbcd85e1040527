"""The code and the message of each fault. Detection is in the other modules of this package."""

from typing import NamedTuple

from lrkit.identification.result import Discontinuity
from lrkit.identification.samples import FRACTIONAL_EPOCH_DECIMALS
from lrkit.logs import Log

#: A run that reaches this fraction of its total is complete: the last steps are often not logged.
MIN_COMPLETE_FRACTION = 0.97
#: A speed within this fraction of the epoch length is attributed to confusing epochs with steps.
_EPOCH_LENGTH_TOLERANCE = 0.05
#: If the epoch length is unknown, so is a speed above this, which is rare for accumulation.
_MAX_ACCUMULATION_FACTOR = 32
#: A speed within this fraction of a whole number is attributed to processes or accumulation.
_WHOLE_FACTOR_TOLERANCE = 0.02

_EXCESS_STEPS_FIX = (
    "Set the schedule's total to the number of optimizer steps, and step the scheduler once per "
    "optimizer step, not once per process or accumulated batch."
)


class Fault(NamedTuple):
    """A problem with a run's learning rate or loss.

    Attributes:
        code: The kind of fault, such as "zero-lr".
        at: Its position on the log's axis.
        message: Its cause and the fix.
    """

    code: str
    at: float
    message: str


def format_position(log: Log, position: float) -> str:
    """Return `position` with the name of the log's axis, such as "step 1,200"."""
    return f"{log.axis} {round(position, FRACTIONAL_EPOCH_DECIMALS):,.12g}"


def build_divergence_fault(log: Log, position: float, description: str) -> Fault:
    """Build `loss-diverged`. `description` completes the sentence "The loss ..."."""
    message = (
        f"The loss {description} from {format_position(log, position)} on. Resume from an earlier "
        "checkpoint with a lower peak, a longer warmup or gradient clipping. If the loss was never "
        "finite, check the data."
    )
    return Fault("loss-diverged", position, message)


def build_resume_fault(log: Log, discontinuity: Discontinuity) -> Fault:
    """Build `resume-reset` or `resume-jump`."""
    if discontinuity.is_reset:
        code = "resume-reset"
        event = "starts again"
        fix = "Save the scheduler's state with the checkpoint, and load it on resume."
    else:
        code = "resume-jump"
        event = "jumps to another step or is replaced"
        fix = "Resume with the same total and batch size, and restore the scheduler's step count."
    message = (
        f"At {format_position(log, discontinuity.position)} the schedule {event}, as after a "
        f"resume: the learning rate changes from {discontinuity.lr_before:.3g} to "
        f"{discontinuity.lr_after:.3g}. {fix}"
    )
    return Fault(code, discontinuity.position, message)


def build_unfinished_warmup_fault(log: Log) -> Fault:
    """Build `warmup-unfinished`, at the last position of `log`."""
    last_position = float(log.positions[-1])
    message = (
        "The learning rate is still increasing when the log ends at "
        f"{format_position(log, last_position)}, so it never decayed. Shorten the warmup or train "
        "for longer."
    )
    return Fault("warmup-unfinished", last_position, message)


def build_never_stepped_fault(log: Log, evidence: str) -> Fault:
    """Build `never-stepped`. `evidence` is a clause that states why a change was expected."""
    message = (
        f"The learning rate stays at {log.rates[0]:.3g}, although {evidence}. Step the scheduler "
        "after each optimizer step, and attach it to the optimizer that trains the model."
    )
    return Fault("never-stepped", float(log.positions[0]), message)


def build_zero_lr_fault(log: Log, start: float, end: float) -> Fault:
    """Build `zero-lr` for the positions from `start` to `end`."""
    message = (
        f"The learning rate is logged as 0 from {format_position(log, start)} to "
        f"{format_position(log, end)}, so those steps do not train the model. Make the schedule "
        "as long as the run, or set its floor."
    )
    return Fault("zero-lr", start, message)


def build_rebound_fault(log: Log, end: float) -> Fault:
    """Build `rebound` for a cosine that ends at position `end`."""
    message = (
        f"The cosine ends at {format_position(log, end)}, and then increases again. "
        f"{_EXCESS_STEPS_FIX}"
    )
    return Fault("rebound", end, message)


def build_ended_early_fault(log: Log, end: float) -> Fault:
    """Build `ended-early` for a schedule that reaches its floor at position `end`."""
    floor_fraction = 1 - end / log.positions[-1]
    message = (
        f"The schedule ends at {format_position(log, end)}, and the last {floor_fraction:.0%} of "
        f"the run is at the floor. {_EXCESS_STEPS_FIX}"
    )
    return Fault("ended-early", end, message)


def build_cut_short_fault(log: Log, end: float) -> Fault:
    """Build `cut-short` for a log that stops before the schedule's last position, `end`."""
    last_position = float(log.positions[-1])
    if log.total and last_position >= MIN_COMPLETE_FRACTION * log.total:
        fix = (
            "The run reached its logged total, so the schedule is too long for it, or is stepped "
            "too rarely: once per epoch, or once for several batches."
        )
    else:
        fix = "Resume the run or add a cooldown. If it is still in progress, pass `running=True`."
    message = (
        f"The log ends at {format_position(log, last_position)} with the learning rate still at "
        f"{log.rates[-1]:.3g}, but the schedule ends at {format_position(log, end)}. {fix}"
    )
    return Fault("cut-short", last_position, message)


def build_early_drop_fault(log: Log, position: float, every: float) -> Fault:
    """Build `early-drop` for a step decay whose drops are `every` positions apart."""
    message = (
        f"Every drop is one interval ({every:,.12g} {log.axis}s) early, so the peak lasts for "
        f"only one {log.axis}. The number of drops is rounded up: use floor(t / every), not ceil."
    )
    return Fault("early-drop", position, message)


def build_decay_offset_fault(log: Log, warmup: float, formula: str) -> Fault:
    """Build `decay-offset`. `formula` is the incorrect expression for the decay's progress."""
    message = (
        f"The decay does not account for the warmup: from {format_position(log, warmup)} on, its "
        f"progress is {formula}. Use (t - warmup) / (total - warmup)."
    )
    return Fault("decay-offset", warmup, message)


def build_wrong_speed_fault(log: Log, position: float, speed: float) -> Fault:
    """Build `wrong-rate` for a schedule that advances at `speed` times the expected speed."""
    factor = max(speed, 1 / speed)
    is_too_fast = speed > 1
    message = (
        f"The schedule advances {factor:,.4g} times too {'fast' if is_too_fast else 'slowly'}: "
        f"likely {_describe_speed_cause(log, factor, is_too_fast)}"
    )
    return Fault("wrong-rate", position, message)


def build_wrong_warmup_fault(
    log: Log, position: float, actual_length: float, expected_length: float
) -> Fault:
    """Build `wrong-rate` for a warmup whose `actual_length` differs from `expected_length`."""
    message = (
        f"The warmup takes {actual_length:,.12g} {log.axis}s, "
        f"{actual_length / expected_length:.3g} times the expected "
        f"{expected_length:,.12g}. Check its unit, and whether the trainer enforces a minimum "
        "length."
    )
    return Fault("wrong-rate", position, message)


def build_mismatch_fault(
    log: Log, position: float, actual_lr: float, expected_lr: float, scale: float | None
) -> Fault:
    """Build `mismatch`. `scale` is the ratio of actual to expected, if that is constant."""
    if scale:
        cause = (
            f"It is {scale:.3g} times the expected learning rate throughout: check for scaling by "
            "batch size, or for another parameter group."
        )
    else:
        cause = "No known cause explains this. Compare the settings with the fitted schedule."
    message = (
        f"At {format_position(log, position)} the learning rate is {actual_lr:.3g}, expected "
        f"{expected_lr:.3g}. {cause}"
    )
    return Fault("mismatch", position, message)


def _describe_speed_cause(log: Log, factor: float, is_too_fast: bool) -> str:
    """Return the most likely reason why a schedule is too fast or too slow by `factor`."""
    if log.epoch_length:
        is_epoch_length = abs(factor / log.epoch_length - 1) < _EPOCH_LENGTH_TOLERANCE
    else:
        is_epoch_length = factor > _MAX_ACCUMULATION_FACTOR
    if is_epoch_length and is_too_fast:
        return "its lengths are in epochs, but it is stepped after every optimizer step."
    if is_epoch_length:
        return "it is stepped once per epoch. Step it after every optimizer step."
    if abs(factor - round(factor)) > _WHOLE_FACTOR_TOLERANCE * factor:
        return "its length was computed for another batch size or dataset."
    fix = "Count its length in optimizer steps, and step it once per optimizer step."
    if is_too_fast:
        return (
            f"it is stepped by each of {factor:.0f} processes, or for each batch under gradient "
            f"accumulation. {fix}"
        )
    return (
        f"its length counts batches, with gradient accumulation over {factor:.0f} or as many "
        f"processes. {fix}"
    )
