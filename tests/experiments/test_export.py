"""`lrkit export`."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.testing import assert_close

from lrkit.errors import InputError
from lrkit.snapshots import Snapshots
from lrkit.training import Settings, Task, export_run, load, train

pytestmark = pytest.mark.filterwarnings("ignore:short-warmup")

SCHEDULE = "sgdr(0.01, period=2, cycles=2)"
GENERATOR = np.random.default_rng(0)
ROWS = GENERATOR.normal(100, 20, size=(20, 3))
SIGNALS = GENERATOR.normal(5, 2, size=(20, 1, 16))
IMAGES = GENERATOR.integers(256, size=(20, 3, 9, 9), dtype=np.uint8)

PREDICTION_SCRIPT = """
import json, sys
sys.modules["lrkit"] = None
import torch
files = {"lrkit.json": ""}
module = torch.export.load(sys.argv[1], extra_files=files).module()
probabilities = module(torch.tensor(json.loads(sys.argv[2])))
print(json.dumps([json.loads(files["lrkit.json"]), probabilities.tolist()]))
"""


def train_on_array(directory, inputs, model):
    labels = np.array(["cat", "dog"] * 10)
    np.savez(directory / "data.npz", x=inputs, y=labels)
    train(directory / "run", Settings(directory / "data.npz", model=model, schedule=SCHEDULE))
    return directory / "run"


def run_pt2(path, *args, **kwargs):
    return torch.export.load(path).module()(*args, **kwargs)


@pytest.fixture(scope="module")
def table_run(tmp_path_factory):
    return train_on_array(tmp_path_factory.mktemp("table"), ROWS, "mlp")


def test_ensemble_predicts_without_lrkit(run_cli, table_run, tmp_path):
    path = tmp_path / "model.pt2"
    assert "ensemble of steps 2, 4" in run_cli("export", table_run, "--out", path).stdout
    command = [sys.executable, "-c", PREDICTION_SCRIPT, path, json.dumps(ROWS.tolist())]
    metadata, probabilities = json.loads(subprocess.check_output(command))
    assert_close(torch.tensor(probabilities).numpy(), load(table_run).probabilities(ROWS))
    assert metadata["classes"] == ["cat", "dog"]
    assert metadata["inputs"] == [{"name": "inputs", "dtype": "float32", "shape": [None, 3]}]


def test_onnx_average_has_mean_weights(run_cli, table_run, tmp_path):
    pytest.importorskip("onnxscript")
    onnxruntime = pytest.importorskip("onnxruntime")
    path = tmp_path / "model.onnx"
    result = run_cli("export", table_run, "--out", path, "--weights", "average", "--json").json
    session = onnxruntime.InferenceSession(path)
    (probabilities,) = session.run(None, {"inputs": ROWS.astype(np.float32)})

    trained = load(table_run)
    average = Snapshots(table_run / "snapshots").average(next(trained.ensemble.members()))
    expected = average(trained.scaling(torch.tensor(ROWS).float())).softmax(1)
    assert_close(torch.tensor(probabilities), expected)
    metadata = json.loads(session.get_modelmeta().custom_metadata_map["lrkit.json"])
    assert metadata == result["metadata"]
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(("model", "inputs"), [("cnn", SIGNALS), ("quick-4", IMAGES)])
def test_built_in_model_takes_inputs_as_stored(tmp_path, model, inputs):
    run_directory = train_on_array(tmp_path, inputs, model)
    export_run(run_directory, tmp_path / "model.pt2", weights="final")
    expected = load(run_directory, weights="final").probabilities(inputs)
    assert_close(run_pt2(tmp_path / "model.pt2", torch.tensor(inputs)).numpy(), expected)


def test_model_of_deep_images_takes_their_values(tmp_path):
    values = np.random.default_rng(0).integers(1024, size=(20, 16, 16, 1), dtype=np.uint16)
    for index, image_values in enumerate(values):
        class_directory = tmp_path / "images" / str(index % 2)
        class_directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image_values[..., 0]).save(class_directory / f"{index}.png")
    train(tmp_path / "run", Settings(tmp_path / "images", model="mlp", schedule=SCHEDULE))
    result = export_run(tmp_path / "run", tmp_path / "new/model.pt2", weights="final")
    assert result["metadata"]["combination"] == "final"
    expected = load(tmp_path / "run", weights="final").probabilities(values)
    assert_close(run_pt2(result["path"], torch.tensor(values).float()).numpy(), expected)


def test_table_model_fills_missing_cells_and_resolves_timestamps(tmp_path):
    rows = [
        f"{1.7e9 + 7 * index % 40},{index % 7 / 2},{'ab'[index % 3 == 0]},{'xy'[index % 2]}\n"
        for index in range(40)
    ]
    (tmp_path / "table.csv").write_text("time,size,color,label\n" + "".join(rows))
    settings = Settings(tmp_path / "table.csv", keep_columns=("time",), schedule=SCHEDULE)
    train(tmp_path / "run", settings)
    metadata = export_run(tmp_path / "run", tmp_path / "model.pt2", last=1)["metadata"]
    assert metadata["features"] == ["time", "size", "color=a", "color=b"]
    inputs = torch.tensor([[1.7e9 + 3, torch.nan, 0, 1], [1.7e9 + 4, 1, 1, 0]], dtype=torch.float64)
    columns = {"time": [1.7e9 + 3, 1.7e9 + 4], "size": [None, 1], "color": ["b", "a"]}
    expected = load(tmp_path / "run", last=1).probabilities(columns)
    assert_close(run_pt2(tmp_path / "model.pt2", inputs).numpy(), expected)


def test_language_model_takes_shorter_context(tmp_path):
    (tmp_path / "text.txt").write_text("the quick brown fox jumps over the lazy dog. " * 40)
    settings = Settings(tmp_path / "text.txt", model="transformer-16", schedule=SCHEDULE)
    train(tmp_path / "run", settings)
    export_run(tmp_path / "run", tmp_path / "model.pt2", last=1)
    tokens = torch.randint(20, (3, 7))
    expected = load(tmp_path / "run", last=1).ensemble(tokens).exp()
    assert_close(run_pt2(tmp_path / "model.pt2", tokens), expected)


class Regressor(nn.Module):
    """A model with keyword arguments, whose outputs pass through `postprocess`."""

    def __init__(self, postprocess):
        super().__init__()
        self.layer = nn.Linear(3, 2)
        self.postprocess = postprocess

    def forward(self, features, offsets):
        return self.postprocess(self.layer(features) + offsets)


def build_task(postprocess=torch.clone):
    features = torch.tensor(ROWS).float() / 100
    batches = [{"features": features, "offsets": features[:, :2], "labels": features[:, 1:]}]
    return Task(Regressor(postprocess), batches, batches, nn.MSELoss())


def build_branching_task():
    return build_task(lambda outputs: outputs if outputs.sum() > 0 else -outputs)


def build_batch_dependent_task():
    return build_task(lambda outputs: outputs if outputs.shape[0] < 64 else -outputs)


def build_random_task():
    return build_task(lambda outputs: outputs + torch.rand_like(outputs))


def train_task(run_directory, function):
    task_name = f"{__file__}:{function.__name__}"
    train(run_directory, Settings(task=task_name, schedule=SCHEDULE))
    return task_name


def test_custom_regression_task_returns_values(tmp_path):
    task_name = train_task(tmp_path / "run", build_task)
    with pytest.raises(InputError, match="`task`"):
        export_run(tmp_path / "run", tmp_path / "model.pt2")
    export_run(tmp_path / "run", tmp_path / "model.pt2", task=task_name)
    inputs = {"features": torch.rand(7, 3), "offsets": torch.rand(7, 2)}
    expected = load(tmp_path / "run", model=build_task().model).predict(inputs)
    assert_close(run_pt2(tmp_path / "model.pt2", **inputs), torch.tensor(expected))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (build_branching_task, "cannot be exported"),
        (build_batch_dependent_task, "at most 63 examples"),
        (build_random_task, "deterministic"),
    ],
)
def test_failed_export_leaves_no_file(tmp_path, function, message):
    task_name = train_task(tmp_path / "run", function)
    with pytest.raises(InputError, match=message):
        export_run(tmp_path / "run", tmp_path / "model.pt2", task=task_name, last=1)
    assert list(tmp_path.iterdir()) == [tmp_path / "run"]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("existing.pt2", [], "exists"),
        ("link.pt2", [], "would overwrite"),
        ("model.bin", [], "must end in .pt2 or .onnx"),
        ("model.pt2", ["--weights", "avrage"], "Did you mean 'average'"),
        ("model.pt2", ["--weights", "final", "--last", 2], "--last 2"),
        ("model.pt2", ["--last", 3], "--last 3"),
    ],
)
def test_invalid_export_changes_no_file(run_cli, table_run, tmp_path, name, options, message):
    (tmp_path / "existing.pt2").write_text("contents")
    (tmp_path / "link.pt2").symlink_to(table_run / "log.csv")
    result = run_cli("export", table_run, "--out", tmp_path / name, *options)
    assert result.exit_code == 2
    assert message in result.stderr
    assert (tmp_path / "existing.pt2").read_text() == "contents"
    assert len(list(tmp_path.iterdir())) == 2
