"""When snapshots are saved, archived and deleted."""

import math

import pytest
import torch
from omegaconf import OmegaConf
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn

import lrkit
from lrkit import InputError
from lrkit.snapshots import Snapshots
from lrkit.torch import Scheduler

#: Cycles end at steps 2, 6 and 14. The run stops inside the fourth cycle.
SCHEDULE = lrkit.sgdr(1, period=2, mult=2, total=20)


def run_steps(snapshots, steps, offset=0):
    """Call `update` at each step with a model whose only weight is the step plus `offset`."""
    model = nn.Linear(1, 1, bias=False)
    for step in steps:
        nn.init.constant_(model.weight, step + offset)
        snapshots.update(model, step)
    return model


@pytest.fixture
def snapshot_store(tmp_path):
    return Snapshots(tmp_path, SCHEDULE)


def test_only_completed_cycles_are_saved(snapshot_store, tmp_path):
    model = run_steps(snapshot_store, range(30))
    assert snapshot_store.steps == Snapshots(tmp_path).steps == [2, 6, 14]
    assert [snapshot_store.load(model, step).weight.item() for step in (2, 6, 14)] == [2, 6, 14]


def test_incumbent_has_weights_of_last_completed_cycle(snapshot_store):
    model = run_steps(snapshot_store, range(30))
    assert snapshot_store.incumbent(model).weight.item() == 14
    assert model.weight.item() == 29


def test_incumbent_is_copy_of_model_in_first_cycle(snapshot_store):
    model = run_steps(snapshot_store, [1])
    incumbent = snapshot_store.incumbent(model)
    assert incumbent is not model
    assert incumbent.weight.item() == 1


def test_metadata_records_format_step_and_schedule(snapshot_store):
    run_steps(snapshot_store, [6])
    expected = {"lrkit_format": "2", "step": "6", "schedule": str(SCHEDULE)}
    with safe_open(snapshot_store.path(6), "pt") as file:
        assert expected.items() <= file.metadata().items()


def test_schedule_is_read_from_latest_snapshot(snapshot_store, tmp_path):
    run_steps(snapshot_store, [2])
    assert Snapshots(tmp_path).schedule == SCHEDULE


@pytest.mark.parametrize(
    "schedule",
    [
        lrkit.sgdr(period=2, cycles=2),
        {"name": "sgdr", "period": 2, "cycles": 2},
        OmegaConf.create({"name": "sgdr", "peak": "3e-4", "period": 2, "cycles": 2}),
    ],
    ids=["no-peak", "mapping", "omegaconf"],
)
def test_schedule_may_omit_peak_or_be_mapping(tmp_path, schedule):
    run_steps(Snapshots(tmp_path, schedule), range(1, 5))
    reopened_store = Snapshots(tmp_path)
    assert reopened_store.steps == [2, 4]
    assert reopened_store.schedule == lrkit.parse(schedule)


def test_resumed_run_archives_snapshot_that_it_replaces(snapshot_store, tmp_path):
    run_steps(snapshot_store, range(1, 15))
    replaced_bytes = snapshot_store.path(6).read_bytes()
    run_steps(Snapshots(tmp_path, SCHEDULE), range(4, 8), offset=100)
    assert [path.read_bytes() for path in tmp_path.glob("set-aside/*")] == [replaced_bytes]


def test_resumed_run_ignores_later_snapshots(snapshot_store, tmp_path):
    run_steps(snapshot_store, range(1, 15))
    resumed_store = Snapshots(tmp_path, SCHEDULE)
    model = run_steps(resumed_store, range(4, 8), offset=100)
    assert resumed_store.incumbent(model).weight.item() == 106
    assert resumed_store.latest() == [2, 6]


def test_resumed_run_archives_snapshot_of_previous_schedule(snapshot_store, tmp_path):
    run_steps(snapshot_store, range(1, 15))
    resumed_store = Snapshots(tmp_path, lrkit.cosine(1, total=16))
    run_steps(resumed_store, range(8, 17))
    assert resumed_store.steps == [2, 6, 16]
    assert [path.name for path in tmp_path.glob("set-aside/*")] == ["step-000000014.1.safetensors"]


def test_shorter_run_archives_all_snapshots_of_previous_run(snapshot_store, tmp_path):
    run_steps(snapshot_store, range(1, 21))
    run_steps(Snapshots(tmp_path, lrkit.sgdr(1, period=4, total=9)), range(1, 10))
    assert Snapshots(tmp_path).steps == [4, 8]
    assert len(list(tmp_path.glob("set-aside/step-*"))) == 3


def test_archiving_does_not_overwrite_earlier_versions(tmp_path):
    for offset in range(3):
        run_steps(Snapshots(tmp_path, SCHEDULE), [1, 2], offset)
    assert len({path.read_bytes() for path in tmp_path.rglob("*.safetensors")}) == 3


def test_cycles_shorter_than_one_step_are_not_saved(tmp_path):
    schedule = lrkit.sgdr(1, period=4, mult=0.5, total=30)
    snapshots = Snapshots(tmp_path, schedule)
    run_steps(snapshots, range(1, 31))
    assert snapshots.steps == [4, 6, 7]
    assert [cycle.end for cycle in schedule.cooldown(20, 5).cycles] == [4, 6, 7, 25]


def test_repeated_step_is_saved_once(snapshot_store, tmp_path):
    run_steps(snapshot_store, [1, 2, 2, 2, 3])
    assert [path.name for path in tmp_path.iterdir()] == ["step-000000002.safetensors"]


def test_keep_deletes_oldest_snapshots(tmp_path):
    snapshots = Snapshots(tmp_path, SCHEDULE, keep=2)
    run_steps(snapshots, range(1, 21))
    assert snapshots.steps == [6, 14]


@pytest.mark.parametrize("keep", [0, 1.5, True, "2"])
def test_invalid_keep_is_rejected(tmp_path, keep):
    with pytest.raises(InputError, match="`keep="):
        Snapshots(tmp_path, SCHEDULE, keep=keep)


def test_jump_over_cycle_end_is_rejected(snapshot_store):
    with pytest.raises(InputError, match="ended at step 6"):
        run_steps(snapshot_store, [4, 8])


def test_snapshots_follow_cooldown_of_scheduler(tmp_path):
    scheduler = Scheduler(torch.optim.SGD(nn.Linear(1, 1).parameters()), lrkit.constant(1))
    snapshots = Snapshots(tmp_path, scheduler)
    run_steps(snapshots, [1, 2])
    scheduler.seek(2)
    scheduler.cooldown(3)
    run_steps(snapshots, range(3, 9))
    assert snapshots.steps == [5]


def test_identical_weights_produce_identical_files(tmp_path):
    for directory_name in "abcd":
        run_steps(Snapshots(tmp_path / directory_name, SCHEDULE), [2])
    assert len({path.read_bytes() for path in tmp_path.glob("*/*")}) == 1


@pytest.mark.parametrize("method_name", ["ensemble", "average"])
@pytest.mark.parametrize(
    ("last", "message"), [(4, "3 snapshots, too few for `last=4`"), (0, "`last=0`")]
)
def test_invalid_last_is_rejected(snapshot_store, method_name, last, message):
    model = run_steps(snapshot_store, range(1, 15))
    with pytest.raises(InputError, match=message):
        getattr(snapshot_store, method_name)(model, last=last)


@pytest.mark.parametrize("method_name", ["ensemble", "average"])
def test_architecture_mismatch_names_tensor_and_shapes(snapshot_store, method_name):
    run_steps(snapshot_store, [2])
    with pytest.raises(InputError, match=r"weight is \(1, 1\) in the snapshot and \(1, 2\)"):
        getattr(snapshot_store, method_name)(nn.Linear(2, 1, bias=False))


@pytest.mark.parametrize("method_name", ["ensemble", "average"])
def test_truncated_snapshot_is_rejected_without_modifying_model(snapshot_store, method_name):
    model = run_steps(snapshot_store, range(1, 15))
    snapshot_store.path(6).write_bytes(snapshot_store.path(6).read_bytes()[:-1])
    with pytest.raises(InputError, match=r"step-000000006\.safetensors is truncated"):
        getattr(snapshot_store, method_name)(model, last=2)
    assert model.weight.item() == 14


@pytest.mark.parametrize(
    ("metadata", "message"), [({"lrkit_format": "3"}, "Upgrade lrkit"), ({}, "not saved by lrkit")]
)
def test_unsupported_format_version_is_rejected(snapshot_store, metadata, message):
    model = nn.Linear(1, 1)
    save_file(model.state_dict(), snapshot_store.path(2), metadata)
    with pytest.raises(InputError, match=message):
        snapshot_store.incumbent(model)


def test_unbound_schedule_is_rejected_at_construction(tmp_path):
    with pytest.raises(lrkit.ScheduleError, match="steps_per_epoch"):
        Snapshots(tmp_path, 'sgdr(1, period="2ep")')


@pytest.mark.parametrize(
    ("schedule", "every", "expected_steps"),
    [
        (None, 4, [4, 8]),
        ("sgdr(1, period=5, cycles=2)", 4, [4, 5, 8, 10]),
        ("constant(1, total=10)", "25%", [3, 5, 8, 10]),
        ("cosine().bind(epochs=2, steps_per_epoch=5)", "0.5ep", [3, 5, 8, 10]),
        ("constant(1).bind(tokens_per_step=1000)", "3k tok", [3, 6, 9]),
    ],
)
def test_every_adds_snapshots_at_its_multiples(tmp_path, schedule, every, expected_steps):
    model = run_steps(Snapshots(tmp_path, schedule, every=every), range(1, 11))
    snapshots = Snapshots(tmp_path)
    assert snapshots.steps == expected_steps
    assert [snapshots.load(model, step).weight.item() for step in snapshots.steps] == expected_steps


def test_passed_multiple_of_every_is_saved_at_next_call(tmp_path):
    run_steps(Snapshots(tmp_path, every=4), range(3, 13, 3))
    assert Snapshots(tmp_path).steps == [6, 9, 12]


@pytest.mark.parametrize("every", [0, 0.5, "soon", "2ep", "1%"])
def test_invalid_every_is_rejected_at_construction(tmp_path, every):
    with pytest.raises(lrkit.ScheduleError, match="every="):
        Snapshots(tmp_path, SCHEDULE, every=every)


def test_every_with_unit_and_no_schedule_is_rejected_at_construction(tmp_path):
    with pytest.raises(lrkit.ScheduleError, match="`steps_per_epoch`"):
        Snapshots(tmp_path, every="2ep")


def test_incumbent_is_last_cycle_rather_than_periodic_snapshot(tmp_path):
    model = run_steps(Snapshots(tmp_path, SCHEDULE, every=4), range(1, 13))
    assert Snapshots(tmp_path).incumbent(model).weight.item() == 6


def test_schedule_that_ends_inside_cycle_stores_final_weights(snapshot_store, tmp_path):
    model = run_steps(snapshot_store, range(1, 21))
    snapshots = Snapshots(tmp_path)
    assert (snapshots.steps, snapshots.latest(), snapshots.final_step) == ([2, 6, 14],) * 2 + (20,)
    assert snapshots.load(model, snapshots.final_step).weight.item() == 20


@pytest.mark.parametrize(
    "schedule", ["constant(1, total=5)", "step_decay(1, factor=0.1, every=2, total=5)"]
)
def test_schedule_without_minimum_stores_final_weights(tmp_path, schedule):
    model = run_steps(Snapshots(tmp_path, schedule), range(1, 6))
    assert Snapshots(tmp_path).load(model, 5).weight.item() == 5


def test_run_that_stops_in_first_cycle_is_loadable(snapshot_store, tmp_path):
    path = snapshot_store.save_final(run_steps(snapshot_store, [1]))
    snapshots = Snapshots(tmp_path)
    assert (snapshots.steps, snapshots.saved(1)) == ([], path)
    assert snapshots.incumbent(nn.Linear(1, 1, bias=False)).weight.item() == 1


def test_final_weights_at_cycle_end_are_its_snapshot(snapshot_store, tmp_path):
    path = snapshot_store.save_final(run_steps(snapshot_store, [1, 2]), 2)
    assert list(tmp_path.iterdir()) == [path] == [snapshot_store.path(2)]


def test_continued_run_archives_earlier_final_weights(snapshot_store, tmp_path):
    snapshot_store.save_final(run_steps(snapshot_store, range(1, 5)))
    run_steps(Snapshots(tmp_path, SCHEDULE), range(5, 8))
    assert Snapshots(tmp_path).final_step == 6
    assert [path.name for path in tmp_path.glob("set-aside/*")] == ["final-000000004.1.safetensors"]


def read_stored_weights(directory):
    snapshots = Snapshots(directory)
    model = nn.Linear(1, 1, bias=False)
    return [snapshots.load(model, step).weight.item() for step in snapshots.steps]


@pytest.mark.parametrize(
    ("rerun_schedule", "rerun_steps", "expected_weights"),
    [
        (SCHEDULE, range(1, 4), [102]),
        (SCHEDULE, range(1, 8), [102, 106]),
        (SCHEDULE, range(4, 8), [2, 106]),
        ("sgdr(1, period=4)", range(1, 6), [104]),
        (SCHEDULE.cooldown(7, 2), range(8, 10), [2, 6, 109]),
    ],
    ids=["rerun", "longer-rerun", "resume", "other-schedule", "branch"],
)
def test_reopened_directory_has_one_run(tmp_path, rerun_schedule, rerun_steps, expected_weights):
    run_steps(Snapshots(tmp_path, SCHEDULE), range(1, 21))
    run_steps(Snapshots(tmp_path, rerun_schedule), rerun_steps, offset=100)
    assert read_stored_weights(tmp_path) == expected_weights
    assert Snapshots(tmp_path).final_step == expected_weights[-1] - 100


def test_resumed_rerun_keeps_its_own_earlier_snapshots(tmp_path):
    run_steps(Snapshots(tmp_path, SCHEDULE), range(1, 21))
    run_steps(Snapshots(tmp_path, SCHEDULE), range(1, 5), offset=100)
    run_steps(Snapshots(tmp_path, SCHEDULE), range(4, 8), offset=100)
    assert read_stored_weights(tmp_path) == [102, 106]


def test_original_run_resumed_after_interrupted_rerun_excludes_the_rerun(tmp_path):
    run_steps(Snapshots(tmp_path, SCHEDULE), range(1, 10))
    run_steps(Snapshots(tmp_path, SCHEDULE), range(1, 4), offset=100)
    run_steps(Snapshots(tmp_path, SCHEDULE), range(10, 15))
    assert read_stored_weights(tmp_path) == [6, 14]


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_divergence_keeps_last_finite_snapshot(tmp_path, value):
    snapshots = Snapshots(tmp_path, SCHEDULE, keep=1)
    run_steps(snapshots, range(1, 5))
    with pytest.warns(lrkit.ScheduleWarning, match="weight is non-finite"):
        model = run_steps(snapshots, range(5, 21), offset=value)
    assert read_stored_weights(tmp_path) == [2]
    assert snapshots.incumbent(model).weight.item() == snapshots.final_step == 2
    assert len(list(tmp_path.glob("non-finite/*"))) == 1


def test_diverged_rerun_archives_nothing(snapshot_store, tmp_path):
    run_steps(snapshot_store, range(1, 21))
    with pytest.warns(lrkit.ScheduleWarning, match="non-finite"):
        run_steps(Snapshots(tmp_path, "sgdr(1, period=3, cycles=3)"), range(1, 10), math.nan)
    assert read_stored_weights(tmp_path) == [2, 6, 14]


def test_saving_without_schedule_is_rejected(tmp_path):
    with pytest.raises(InputError, match="`schedule`"):
        run_steps(Snapshots(tmp_path), [1])
