"""Find the scheduler type among the settings that a log prints."""

import re

#: In a structured log, the settings are within this many characters of the start.
SETTINGS_SEARCH_LENGTH = 20_000

_SCHEDULER_TYPE = re.compile(r"plateau|cos|linear|poly|one.?cycle|exp|step|constant|fixed|none")
_SCHEDULER_SETTING = re.compile(
    r"(?:(?<![a-z_])(?<!noise )(?!schedule\b)|lr[_ ]|rate[_ ])"  # not a diffusion noise schedule
    r"(?:schedul(?:er?|ing)|sched|policy|decay_style)(?:_type|_name)?"
    r"""["']?[\s.]*[:=.|][\s"'{<]*(?:_?(?:name|type)["']?\s*[:=][\s"']*)?([\w.]{1,80})"""
)


def find_scheduler_types(text: str) -> set[str]:
    """Return the scheduler types that settings such as `lr_scheduler_type=cosine` name."""
    text = text.lower()
    scheduler_types = {"plateau"} if "onplateau" in text else set()
    for value in _SCHEDULER_SETTING.findall(text):
        match = _SCHEDULER_TYPE.search(value.rpartition(".")[2])
        if match:
            scheduler_types.add(match[0])
    return scheduler_types
