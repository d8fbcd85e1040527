"""The findings of `Schedule.check`."""

import pytest

import lrkit


@pytest.mark.parametrize(
    "text, code, message_part",
    [
        ("sgdr(1, period=10, mult=2, total=100)", "ends-mid-cycle", "70 steps or 150 steps"),
        ("cosine(1, warmup=40, total=100)", "long-warmup", "40%"),
        ("multistep(1, factor=0.1, at=[5, 200]).bind(steps=100)", "unused-drop", "200"),
        ("step_decay(1, factor=0.1, every=3, total=1000)", "vanishing-rate", "epochs"),
    ],
)
def test_misconfiguration_produces_one_finding(text, code, message_part):
    (finding,) = lrkit.parse(text).check()
    assert finding.code == code
    assert message_part in finding.message


@pytest.mark.parametrize(
    "text", ["sgdr(1, cycles=4, mult=2)", "one_cycle(1)", 'wsd(1, decay="20%", warmup="2%")']
)
def test_typical_schedule_has_no_findings(text):
    assert lrkit.parse(text).bind(steps=10**5).check() == []


@pytest.mark.parametrize("beta2, expected_codes", [(0.999, ["short-warmup"]), (0.95, [])])
def test_short_warmup_depends_on_beta2(beta2, expected_codes):
    findings = lrkit.cosine(1, warmup=100, total=10**5).check(beta2=beta2)
    assert [finding.code for finding in findings] == expected_codes
