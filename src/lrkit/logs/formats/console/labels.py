"""Find the labeled numbers on one line of console output."""

import re
from collections import Counter
from typing import NamedTuple

from lrkit.logs.field_names import (
    LR_WORDS,
    MAX_PARAM_GROUPS,
    PROGRESS_BAR_FIELD,
    SETTING_ROLES,
    TOTAL_SUFFIX,
    TRACKER_STEP_FIELD,
    TRAINING_WORDS,
    VALIDATION_WORDS,
    Role,
    get_role,
    number_repeated_name,
    split_words,
)

NUMBER = re.compile(
    # Not part of a word such as "resnet-50", unless the word is a label as in "step100".
    r"(?:(?<![\w.@])(?<![A-Za-z][-/])|(?<=[a-z]\.)"
    r"|(?<=epoch)|(?<=\bep)|(?<=iter)|(?<=\bit)|(?<=step)|(?<=lr)(?=0\.))"
    # "1,000", "-1.5e-3", "nan", or the end of a range such as "1-50".
    r"(?P<value>(?<![\d-])-?(?:[1-9]\d{0,2}(?:,\d{3})+(?![\d.])|(?:\d+(?:\.\d+)?|\.\d+)(?:e[-+]?\d+)?"
    r"|(?:nan|inf)\b)|(?<=\d-)\d+)"
    # "12k", "7/100", "7 of 100".
    r"(?P<unit>k\b)?(?:(?: */ *| of )(?P<total>\d{1,3}(?:,\d{3})+|\d+)(?![\d.]))?",
    re.I,
)
_TIMESTAMP = re.compile(
    r"(?<!\d)(?<!\de-)\d{2,4}[-/.]\d\d?[-/.]\d{2,4}(?![\d.])"
    r"|(?:\b\d\d/\d\d )?(?<![\d.])\d+:\d\d(?::\d\d(?:[.,]\d+)?|(?=[<\]]))"
)
#: Text between a label and its number, as in "lr(Cosine): 0.1" and "loss: tensor(2.5)".
_ANNOTATION = re.compile(r"\(\w{1,12}\)|\([a-z]{1,40}\)|(?:np\.)?(?:float\d*|tensor|array)\(", re.I)
_PROGRESS_BAR_GRAPHIC = re.compile(r"\d+%\|[^|]*(?=\|)")
_PRECEDING_WORDS = re.compile(
    r"""([A-Za-z_][\w/.@-]*(?: [A-Za-z_][\w/.@-]*)*)[\s"'`*:=?#>|\[({-]*$"""
)
_TRAILING_LABEL = re.compile(
    r" ?(?:th )?(epoch|batch|step|iter|iteration|rate|loss)\b(?![ :=]*[\[(]?\d)", re.I
)
_OPEN_LR_MAPPING = re.compile(r"""\b(?:lrs?|learning.rates?)["']?[:= ]+\{[^{}]*$""", re.I)
_OPEN_NUMBER_LIST = re.compile(r"\[[\d.e\s+-]+ $", re.I)
_GROUP_SEPARATOR = re.compile(r"""["']?, *["']?| ?/ ?""")
_EPOCH_BATCH_SEPARATOR = re.compile(r"[\s\])]*[\[(][\s\[]*|,\s*(?=\s)|[\s\]]*,? *")
_STANDALONE_WORD = re.compile(r"(?<![\w/.])[a-z]+(?![\w/.])")
_SETTING_NAME = re.compile(
    r"batch_?size|weight_decay|seed|workers|momentum|warmup|optimizer|_dir|_path|resume|dropout",
    re.I,
)

_LINKING_WORDS = {
    "is", "to", "of", "set", "now", "at", "was", "be", "as", "changed", "adjusted", "updated",
}  # fmt: skip
#: These belong to the label that follows them.
_QUALIFIERS = VALIDATION_WORDS | TRAINING_WORDS | {
    "learning", "learn", "total", "global", "num", "min", "max", "base", "initial", "init", "best",
    "start", "final", "warmup", "avg", "average", "mean", "lm", "backbone", "encoder", "decoder",
    "optimization", "accumulation", "loss", "lr", "decay", "per", "batch", "save", "log", "every",
}  # fmt: skip
_SPLIT_WORDS = VALIDATION_WORDS | TRAINING_WORDS | {"testing", "evaluating"}
#: A provisional name, for a learning rate that replaces the earlier ones on its line.
_REPLACEMENT_LR = "new rate"

#: A line with this many distinct setting names is a dump of the run's arguments.
_MIN_ARGUMENT_DUMP_SETTINGS = 4
# How many characters from a number are searched for its label, for "lr" and for a split's name.
_LABEL_LOOKBEHIND = 200
_LABEL_LOOKAHEAD = 40
_LR_SENTENCE_LOOKBEHIND = 80
_SPLIT_LOOKBEHIND = 300


class FieldSpan(NamedTuple):
    """A named number on a line. Its label starts at `label_start`, and it spans `start:end`."""

    name: str
    label_start: int
    start: int
    end: int


class _Context(NamedTuple):
    """The surroundings of a number.

    Attributes:
        before: The text before the number.
        gap: The part of `before` since the previous number.
        after: The text after the number.
        has_total: Whether a total follows, as in "7/100".
        previous_name: The name of the previous number.
    """

    before: str
    gap: str
    after: str
    has_total: bool
    previous_name: str

    @property
    def previous_role(self) -> Role:
        return get_role(self.previous_name)


def mask_timestamps(line: str) -> str:
    """Return `line` with its dates and times replaced by as many spaces."""
    return _mask_matches(_TIMESTAMP, line)


def find_labeled_fields(line: str) -> list[FieldSpan]:
    """Return the numbers on `line` that can be named.

    Lines that differ only in their digits yield the same spans.
    """
    line = _mask_matches(_PROGRESS_BAR_GRAPHIC, _mask_matches(_ANNOTATION, mask_timestamps(line)))
    spans: list[FieldSpan] = []
    previous_end = 0
    name = ""
    for number in NUMBER.finditer(line):
        window_start = max(number.start() - _LABEL_LOOKBEHIND, 0)
        context = _Context(
            before=line[window_start : number.start()],
            gap=line[max(previous_end, window_start) : number.start()],
            after=line[number.end() : number.end() + _LABEL_LOOKAHEAD],
            has_total=bool(number["total"]),
            previous_name=name,
        )
        name = _infer_name(number["value"], context)
        if name == _REPLACEMENT_LR:  # "reducing lr from 0.1 to 0.01"
            spans = [span for span in spans if get_role(span.name) != "lr"]
            name = "learning rate"
        if name and (name != PROGRESS_BAR_FIELD or context.has_total):
            spans += build_spans(name, number, len(context.gap))
        previous_end = number.end()
    setting_names = {setting.lower() for setting in _SETTING_NAME.findall(line)}
    if len(setting_names) >= _MIN_ARGUMENT_DUMP_SETTINGS:
        return [span for span in spans if get_role(span.name) in SETTING_ROLES]
    return _number_repeated_spans(_mark_validation_spans(line, spans))


def build_spans(name: str, number: re.Match[str], label_length: int) -> list[FieldSpan]:
    """Return the span of a number, and one for a total or a second learning rate after its slash.

    Args:
        name: The name of the field.
        number: A match of `NUMBER`.
        label_length: The number of characters before the match that contain the label.
    """
    start = number.start()
    end = max(number.end("value"), number.end("unit"))
    spans = [FieldSpan(name, start - label_length, start, end)]
    role = get_role(name)
    if number["total"] and role in ("step", "epoch", "total_epochs", "lr"):
        second_name = name if role == "lr" else name + TOTAL_SUFFIX
        spans.append(FieldSpan(second_name, start, *number.span("total")))
    return spans


def _mask_matches(pattern: re.Pattern[str], line: str) -> str:
    return pattern.sub(lambda match: " " * len(match[0]), line)


def _infer_name(number: str, context: _Context) -> str:
    label, is_linked = _extract_label(context.gap)
    if label and get_role(label) != "other":
        return label
    if number.isdigit():
        return _infer_counter_name(label, context)
    if label and "{" in context.before and _OPEN_LR_MAPPING.search(context.before):
        return f"lr/{label}"
    if context.previous_role in ("step", "epoch") and context.gap.strip() in (":", "="):
        is_linked = True  # "lr for epoch 3: 0.1"
    if is_linked and LR_WORDS.intersection(split_words(context.before[-_LR_SENTENCE_LOOKBEHIND:])):
        return _REPLACEMENT_LR
    trailing_label = _TRAILING_LABEL.match(context.after)
    if trailing_label:
        return trailing_label[1]
    is_in_list = _GROUP_SEPARATOR.fullmatch(context.gap) or _OPEN_NUMBER_LIST.search(context.before)
    return context.previous_name if context.previous_role == "lr" and is_in_list else label


def _extract_label(gap: str) -> tuple[str, bool]:
    """Return the label at the end of `gap`, and whether a word such as "is" follows it."""
    match = _PRECEDING_WORDS.search(gap)
    words = match[1].rstrip(".-").split() if match else []
    is_linked = False
    while words and words[-1].lower() in _LINKING_WORDS:
        words.pop()
        is_linked = True
    word_count = 1
    while word_count < len(words) and words[-word_count - 1].lower() in _QUALIFIERS:
        word_count += 1
    if word_count == 1 and words and words[-1].lower() == "rate":  # "error rate", "drop rate"
        word_count = 2
    return " ".join(words[-word_count:]), is_linked


def _infer_counter_name(label: str, context: _Context) -> str:
    """Name an integer without a known label by the punctuation around it."""
    before = context.before.strip()
    gap = context.gap
    after = context.after
    trailing_label = _TRAILING_LABEL.match(after)
    if trailing_label:
        return trailing_label[1]
    if not before and re.match(r" +\| +[A-Za-z]", after):
        return TRACKER_STEP_FIELD  # "120 | loss 0.53"
    is_bracketed = gap.endswith(" [") and not label and re.match(r"] \w+=", after)
    if is_bracketed or (not before and after.startswith(": ")):
        return "batch"  # "[120] loss=0.53", "120: 0.53 avg loss"
    if context.previous_role == "epoch" and _EPOCH_BATCH_SEPARATOR.fullmatch(gap):
        return "batch" if context.has_total or after.startswith("]") else ""
    if re.match(r"\]?\s*[\[(] *\d+ */ *\d", after) and (label or "[" in gap):
        return "epoch"  # "Train: 3 [50/1251]", "[3/90][50/1251]"
    if before == "[" and re.match(r", *\d+\]", after):
        return "epoch"  # "[3,  200] loss: 0.53"
    is_unlabeled = not label or label.lower() in TRAINING_WORDS or "[" in gap or "|" in gap
    return PROGRESS_BAR_FIELD if context.has_total and is_unlabeled else label


def _mark_validation_spans(line: str, spans: list[FieldSpan]) -> list[FieldSpan]:
    """Prefix "val" to the losses and steps on a line that reports an evaluation."""
    if any(get_role(span.name) == "lr" for span in spans):
        return spans
    return [
        span._replace(name=f"val {span.name}") if _is_validation_span(line, span) else span
        for span in spans
    ]


def _is_validation_span(line: str, span: FieldSpan) -> bool:
    if get_role(span.name) not in ("loss", "step", "total_steps"):
        return False
    before = line[max(span.start - _SPLIT_LOOKBEHIND, 0) : span.start].lower()
    splits = [word for word in _STANDALONE_WORD.findall(before) if word in _SPLIT_WORDS]
    return bool(splits) and splits[-1] not in TRAINING_WORDS


def _number_repeated_spans(spans: list[FieldSpan]) -> list[FieldSpan]:
    occurrences: Counter[str] = Counter()
    unique_spans = []
    for span in spans:
        occurrences[span.name] += 1
        max_occurrences = 1 if span.name.endswith(TOTAL_SUFFIX) else MAX_PARAM_GROUPS
        if occurrences[span.name] <= max_occurrences:
            unique_name = number_repeated_name(span.name, occurrences[span.name])
            unique_spans.append(span._replace(name=unique_name))
    return unique_spans
