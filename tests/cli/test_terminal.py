import numpy as np
import pytest

from lrkit.report.blocks import Chart, Series
from lrkit.report.terminal import print_blocks


@pytest.fixture
def render_lines(capsys):
    def render_chart_lines(*series, **options):
        print_blocks([Chart("step", "lr", series, **options)])
        return capsys.readouterr().out.splitlines()

    return render_chart_lines


def test_decay_runs_from_top_left_to_bottom_right(render_lines):
    lines = render_lines(Series("", [0, 1000], [6e-4, 0]))
    top_tick, _, top_row = lines[1].partition("┤")
    bottom_tick, _, bottom_row = lines[12].partition("┤")
    assert (top_tick.strip(), bottom_tick.strip()) == ("0.0006", "0")
    assert top_row[0] != " "
    assert len(bottom_row.rstrip()) == len(lines[13].partition("└")[2])
    assert lines[14].split() == ["0", "step", "1,000"]


def test_non_finite_points_are_skipped(render_lines):
    lines_with_gaps = render_lines(Series("", [0, 1, 2, 3], [1, np.nan, 0, 4]), log_y=True)
    assert lines_with_gaps == render_lines(Series("", [0, 3], [1, 4]), log_y=True)


def test_escape_codes_in_labels_are_replaced(render_lines):
    lines = render_lines(Series("\x1b[2J", [0, 1], [0, 1]), Series("[bold]", [0, 1], [1, 0]))
    assert [line.split()[-1] for line in lines[-2:]] == ["�[2J", "[bold]"]
