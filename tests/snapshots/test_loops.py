"""Every training loop gets each cycle's snapshot at its minimum, however it counts and skips."""

import copy
import math
import pickle
import random
from dataclasses import dataclass

import pytest
import torch
from pytest import approx
from torch import nn

import lrkit
from lrkit import InputError
from lrkit.snapshots import Snapshots
from lrkit.torch import Scheduler

pytestmark = pytest.mark.filterwarnings("error::lrkit.ScheduleWarning", "ignore:ends-mid-cycle")

STEPS_PER_EPOCH = 5
SCHEDULE = lrkit.sgdr(0.5, period=10).bind(epochs=6, steps_per_epoch=STEPS_PER_EPOCH)


@dataclass(frozen=True)
class Loop:
    """A training loop in which each step subtracts its learning rate from the only weight.

    Attributes:
        schedule: The bound schedule. The loop attempts its total number of steps.
        skipped: The attempts, from 0, whose gradients overflow.
        lr_source: "scheduler", "scaler" (a scheduler with `scaler`), "guarded" (a scheduler that
            is stepped only after real steps), "attempts" or "steps" (what the loop evaluates
            `schedule` at).
        counter: What the loop passes as `step`.
        first_index: The first value of the counter.
        call_site: When the loop calls `update`.
        passes_scheduler: Whether `Snapshots` receives the scheduler or the schedule.
        accumulation: The number of micro-batches in a step.
        is_fused: Whether the optimizer itself skips the steps.
    """

    schedule: lrkit.Schedule = SCHEDULE
    skipped: tuple[int, ...] = ()
    lr_source: str = "scaler"
    counter: str = "attempts"
    first_index: int = 1
    call_site: str = "after_scheduler"
    passes_scheduler: bool = False
    accumulation: int = 1
    is_fused: bool = False


class LoopRunner:
    """Runs a `Loop`, and records the weight at each position in the schedule."""

    def __init__(self, loop, directory):
        self.loop = loop
        self.model = nn.Linear(1, 1, bias=False, dtype=torch.float32)
        nn.init.zeros_(self.model.weight)
        self.optimizer = torch.optim.SGD(self.model.parameters(), fused=loop.is_fused)
        self.scaler = torch.amp.GradScaler("cpu", init_scale=1.0)
        self.scheduler = None
        if loop.lr_source not in ("attempts", "steps"):
            scaler = self.scaler if loop.lr_source == "scaler" else None
            self.scheduler = Scheduler(self.optimizer, loop.schedule, scaler=scaler)
        source = self.scheduler if loop.passes_scheduler else None
        self.snapshots = Snapshots(directory, source or loop.schedule)
        self.step_count = 0
        self.weights = {}

    def run_attempts(self, attempts):
        for attempt in attempts:
            self.run_attempt(attempt)
        return self

    def run_attempt(self, attempt):
        loop = self.loop
        is_skipped = attempt in loop.skipped
        position = attempt if loop.lr_source == "attempts" else self.step_count
        if self.scheduler is None:
            self.optimizer.param_groups[0]["lr"] = loop.schedule(position)
        for index in range(loop.accumulation):
            loss = self.model.weight.sum() / loop.accumulation * (math.inf if is_skipped else 1)
            self.scaler.scale(loss).backward()
            if loop.call_site == "micro_batch" and index < loop.accumulation - 1:
                self.call_update(attempt, index)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.step_count += not is_skipped
        if loop.lr_source == "attempts" or not is_skipped:
            self.weights[position + 1] = self.model.weight.item()
        if loop.call_site == "before_scheduler":
            self.call_update(attempt, loop.accumulation - 1)
        if self.scheduler is not None and not (is_skipped and loop.lr_source == "guarded"):
            self.scheduler.step()
        is_due = loop.call_site != "epoch" or (attempt + 1) % STEPS_PER_EPOCH == 0
        if loop.call_site != "before_scheduler" and is_due:
            self.call_update(attempt, loop.accumulation - 1)

    def call_update(self, attempt, index):
        loop = self.loop
        counters = {
            "attempts": attempt + loop.first_index,
            "micro_batches": attempt * loop.accumulation + index + loop.first_index,
            "epochs": attempt // STEPS_PER_EPOCH + loop.first_index,
            "steps": self.step_count,
        }
        self.snapshots.update(self.model, counters[loop.counter])

    def check_snapshots(self):
        """Check the reopened directory. A last cycle with skipped steps ends with the run."""
        snapshots = Snapshots(self.snapshots.folder)
        cycle_ends = [cycle.end for cycle in self.loop.schedule.cycles]
        expected = {end: self.weights.get(end, self.model.weight.item()) for end in cycle_ends}
        actual = {step: snapshots.load(self.model, step).weight.item() for step in snapshots.steps}
        assert actual == expected, self.loop


def run_loop(loop, directory):
    return LoopRunner(loop, directory).run_attempts(range(loop.schedule.total))


@pytest.mark.parametrize("lr_source", ["scaler", "scheduler", "guarded", "attempts", "steps"])
@pytest.mark.parametrize("first_index", [0, 1])
@pytest.mark.parametrize("skipped", [(), (0,), (1, 2, 4)], ids=str)
def test_snapshots_are_at_the_minima(tmp_path, lr_source, first_index, skipped):
    loop = Loop(lr_source=lr_source, first_index=first_index, skipped=skipped)
    run_loop(loop, tmp_path).check_snapshots()


@pytest.mark.parametrize("first_index", [0, 1])
def test_update_before_each_step_saves_the_last_step(tmp_path, first_index):
    runner = LoopRunner(Loop(), tmp_path)
    for step in range(SCHEDULE.total):
        runner.snapshots.update(runner.model, step + first_index)
        runner.model.weight.grad = torch.ones(1, 1)
        runner.optimizer.step()
        runner.scheduler.step()
        runner.weights[step + 1] = runner.model.weight.item()
    runner.check_snapshots()


def test_update_may_follow_a_step_without_gradients(tmp_path):
    runner = LoopRunner(Loop(lrkit.cosine(0.1, total=5)), tmp_path)
    for step in range(1, 6):
        runner.optimizer.step()
        runner.snapshots.update(runner.model, step)
        runner.scheduler.step()
    assert runner.snapshots.steps == [5]


def test_cooldown_is_followed_if_the_optimizer_hides_its_parameters(tmp_path):
    runner = LoopRunner(Loop(lrkit.constant(0.1, total=100)), tmp_path)
    runner.optimizer.param_groups[0]["params"] = []  # as under ZeRO-3, between steps
    for step in range(1, 9):
        runner.optimizer.step()
        runner.scheduler.step()
        if step == 5:
            runner.scheduler.cooldown(3)
        runner.snapshots.update(runner.model, step)
    assert runner.snapshots.steps == [8]


def test_keep_retains_the_incumbent_beside_periodic_snapshots(tmp_path):
    model = nn.Linear(1, 1)
    snapshots = Snapshots(tmp_path, lrkit.sgdr(0.1, period=10), every=3, keep=2)
    for step in range(1, 29):
        nn.init.constant_(model.weight, step)
        snapshots.update(model, step)
    assert snapshots.steps == [20, 24, 27]
    assert snapshots.cycle_steps == [20]
    assert snapshots.incumbent(model).weight.item() == 20


def test_only_temporary_files_are_deleted(tmp_path):
    (tmp_path / ".tmp_notes").touch()
    (tmp_path / ".tmpBackup").mkdir()
    (tmp_path / ".tmpa1B2c3").touch()
    run_loop(Loop(), tmp_path)
    assert {path.name for path in tmp_path.glob(".tmp*")} == {".tmp_notes", ".tmpBackup"}


def test_snapshot_after_skipped_steps_has_every_step_of_its_cycle(tmp_path):
    runner = run_loop(Loop(skipped=(1, 2, 4)), tmp_path)
    expected_weight = -sum(SCHEDULE(step) for step in range(10))
    assert runner.snapshots.load(runner.model, 10).weight.item() == approx(expected_weight)


@pytest.mark.parametrize("loop_options", [{"skipped": (3,)}, {"skipped": (9,)}, {"first_index": 0}])
def test_single_cosine_stores_final_weights(tmp_path, loop_options):
    runner = run_loop(Loop(lrkit.cosine(0.5, total=10), **loop_options), tmp_path)
    runner.check_snapshots()
    assert runner.snapshots.incumbent(runner.model).weight.item() == runner.model.weight.item()
    assert [path.name for path in tmp_path.iterdir()] == ["step-000000010.safetensors"]


def test_run_that_ends_inside_cycle_after_skips_stores_final_weights(tmp_path):
    runner = run_loop(Loop(lrkit.sgdr(0.5, period=10, total=15), skipped=(3, 12)), tmp_path)
    snapshots = Snapshots(tmp_path)
    assert (snapshots.steps, snapshots.final_step) == ([10], 13)
    assert snapshots.load(runner.model, 13).weight.item() == runner.model.weight.item()


def test_cycle_that_user_cuts_short_has_no_snapshot(tmp_path):
    runner = LoopRunner(Loop(skipped=(3,)), tmp_path).run_attempts(range(29))
    runner.snapshots.save_final(runner.model, 29)
    assert (runner.snapshots.steps, runner.snapshots.final_step) == ([10, 20], 28)


def test_loop_that_makes_up_for_skipped_steps_replaces_last_snapshot(tmp_path):
    LoopRunner(Loop(skipped=(3, 4)), tmp_path).run_attempts(range(32)).check_snapshots()
    assert not (tmp_path / "set-aside").exists()


@pytest.mark.parametrize("lr_source", ["scaler", "attempts"])
def test_call_before_first_step_does_not_shift_snapshots(tmp_path, lr_source):
    runner = LoopRunner(Loop(lr_source=lr_source), tmp_path)
    runner.snapshots.update(runner.model, 0)
    runner.run_attempts(range(30)).check_snapshots()


@pytest.mark.parametrize("first_index", [0, 1])
def test_resumed_loop_without_scheduler_is_located_by_its_learning_rate(tmp_path, first_index):
    runner = LoopRunner(Loop(lr_source="attempts", first_index=first_index), tmp_path)
    runner.run_attempts(range(13))
    runner.snapshots = Snapshots(tmp_path, SCHEDULE)
    runner.run_attempts(range(13, 30)).check_snapshots()


def test_scheduler_state_loaded_after_first_call_is_a_resume(tmp_path):
    first_runner = LoopRunner(Loop(), tmp_path).run_attempts(range(13))
    runner = LoopRunner(Loop(), tmp_path)
    runner.snapshots.update(runner.model, 0)
    runner.model.load_state_dict(first_runner.model.state_dict())
    runner.scheduler.load_state_dict(first_runner.scheduler.state_dict())
    runner.step_count = 13
    runner.weights = first_runner.weights
    runner.run_attempts(range(13, 30)).check_snapshots()


def test_cycle_that_ends_before_first_epoch_call_is_rejected(tmp_path):
    runner = LoopRunner(Loop(lrkit.sgdr(0.5, period=3, total=30), call_site="epoch"), tmp_path)
    with pytest.raises(InputError, match="cycle ended at step 3"):
        runner.run_attempts(range(2 * STEPS_PER_EPOCH))


def test_resumed_epoch_counter_without_scheduler_is_rejected(tmp_path):
    runner = LoopRunner(Loop(lr_source="attempts", counter="epochs", call_site="epoch"), tmp_path)
    with pytest.raises(InputError, match="`step`"):
        runner.run_attempts(range(10, 20))


def test_cooldown_of_scheduler_is_followed_without_passing_it(tmp_path):
    runner = LoopRunner(Loop(), tmp_path).run_attempts(range(12))
    runner.scheduler.cooldown(3)
    assert runner.run_attempts(range(12, 15)).snapshots.steps == [10, 15]


def test_moving_average_follows_scheduler_of_trained_model(tmp_path):
    runner = LoopRunner(Loop(skipped=(1, 2)), tmp_path / "trained")
    average_model = copy.deepcopy(runner.model).requires_grad_(False)
    snapshots = Snapshots(tmp_path / "average", SCHEDULE)
    for attempt in range(12):
        runner.run_attempt(attempt)
        average_model.load_state_dict(runner.model.state_dict())
        snapshots.update(average_model, attempt)
    assert snapshots.load(average_model, 10).weight.item() == runner.weights[10]


def test_unpickled_snapshots_continue_the_run(tmp_path):
    runner = LoopRunner(Loop(lr_source="attempts"), tmp_path).run_attempts(range(13))
    runner.snapshots = pickle.loads(pickle.dumps(runner.snapshots))
    runner.run_attempts(range(13, 30)).check_snapshots()


def sample_loop(generator):
    schedule = generator.choice(
        [
            lrkit.sgdr(0.5, period=7, cycles=2, warmup=2),
            lrkit.sgdr(0.5, period=10),
            lrkit.cosine(0.5),
        ]
    )
    if schedule.total:
        schedule = lrkit.chain(schedule, lrkit.cosine(0.5, total=6))
    schedule = schedule.bind(epochs=4, steps_per_epoch=STEPS_PER_EPOCH)
    lr_source = generator.choice(["scaler", "scheduler", "guarded", "attempts", "steps"])
    call_site = generator.choice(["after_scheduler", "before_scheduler", "micro_batch", "epoch"])
    counters = {"micro_batch": ["micro_batches"], "epoch": ["attempts", "epochs"]}
    counter = generator.choice([*counters.get(call_site, ["attempts"]), "steps"])
    skipped = tuple(generator.sample(range(schedule.total), generator.randrange(4)))
    if lr_source == "attempts" and (call_site == "epoch" or counter != "attempts"):
        # Nothing shows that a cycle ended in a skipped step, which is an error.
        skipped = tuple(set(skipped) - {cycle.end - 1 for cycle in schedule.cycles})
    is_fused = generator.random() < 0.2
    return Loop(
        schedule,
        skipped,
        lr_source,
        counter,
        first_index=generator.randrange(2),
        call_site=call_site,
        passes_scheduler=generator.random() < 0.5,
        accumulation=generator.choice([2, 3] if call_site == "micro_batch" else [1, 2]),
        is_fused=is_fused,
    )


def test_random_loops_keep_every_snapshot(tmp_path, property_scale):
    for seed in range(25 * property_scale):
        run_loop(sample_loop(random.Random(seed)), tmp_path / str(seed)).check_snapshots()
