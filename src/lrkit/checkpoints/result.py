"""The description of an average."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

_RECORD_FORMAT_VERSION = 1


class Member(NamedTuple):
    """One checkpoint of an average. Its `step` is None if neither it nor its name has one."""

    path: Path
    step: int | None
    weight: float


class Interval(NamedTuple):
    """The steps between two consecutive members.

    Attributes:
        start: The step of the earlier member.
        stop: The step of the later member.
        scale: The factor that the average applies to the updates of these steps.
        lr: The run's mean learning rate in these steps, if it is known.
    """

    start: int
    stop: int
    scale: float
    lr: float | None


@dataclass(frozen=True)
class AverageResult:
    """The result of `average_checkpoints`.

    Attributes:
        members: The averaged checkpoints, oldest first.
        output: The file or directory that was written.
        schedule: The text of a schedule that has the scaled mean learning rate of each interval.
            It is None if the steps are unknown, or if only a log of changing rates is known.
        intervals: The steps between the members, if those are known and distinct.
        notes: What was left out or assumed.
    """

    members: list[Member]
    output: Path
    schedule: str | None
    intervals: list[Interval]
    notes: list[str]

    def to_json(self) -> dict[str, Any]:
        """Return the attributes as JSON values."""
        return {
            "members": [member._asdict() | {"path": str(member.path)} for member in self.members],
            "output": str(self.output),
            "schedule": self.schedule,
            "intervals": [interval._asdict() for interval in self.intervals],
            "notes": self.notes,
        }

    def create_record(self) -> dict[str, Any]:
        """Return the part of the description that the output stores."""
        members = self.to_json()["members"]
        return {"format": _RECORD_FORMAT_VERSION, "members": members, "schedule": self.schedule}
