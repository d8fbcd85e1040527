"""Averaging the directories that Transformers writes."""

import json

import pytest
import torch
from checkpoint_fixtures import assert_is_mean, hash_files, randomize_weights
from safetensors.torch import load_file, save_file

import lrkit
from lrkit import InputError
from lrkit.checkpoints import average_checkpoints
from lrkit.snapshots import Snapshots

transformers = pytest.importorskip("transformers")


def create_language_model(**settings):
    torch.manual_seed(0)
    sizes = {"n_layer": 1, "n_embd": 8, "n_head": 2, "n_positions": 8, "vocab_size": 16}
    config = transformers.GPT2Config(**sizes | settings, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


def save_checkpoints(directory, shard_sizes=("1GB", "1KB", "2KB"), dtype=torch.float32):
    model = create_language_model().to(dtype)
    states = []
    for step, shard_size in zip((500, 1000, 1500), shard_sizes, strict=True):
        states.append(randomize_weights(model, step))
        model.save_pretrained(directory / f"checkpoint-{step}", max_shard_size=shard_size)
    return states


def load_state(directory):
    model = transformers.AutoModelForCausalLM.from_pretrained(directory)
    assert model.lm_head.weight is model.transformer.wte.weight
    return model.state_dict()


def run_trainer(directory, callbacks=(), **settings):
    from tokenizers import Tokenizer, models

    arguments = transformers.TrainingArguments(
        directory, max_steps=12, save_steps=4, logging_steps=1, learning_rate=0.01, use_cpu=True,
        per_device_train_batch_size=1, report_to=[], disable_tqdm=True, **settings,
    )  # fmt: skip
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.WordLevel({"a": 0, "b": 1}, "a")), pad_token="a"
    )
    dataset = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 12
    trainer = transformers.Trainer(
        create_language_model(), arguments, train_dataset=dataset, processing_class=tokenizer,
        callbacks=list(callbacks),
    )  # fmt: skip
    trainer.train()
    trainer.save_model()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_differently_sharded_checkpoints_load_with_tied_weights(tmp_path, dtype):
    states = save_checkpoints(tmp_path / "run", dtype=dtype)
    result = average_checkpoints([tmp_path / "run"], tmp_path / "average")
    assert [member.step for member in result.members] == [500, 1000, 1500]
    assert_is_mean(load_state(tmp_path / "average"), states)


@pytest.mark.parametrize("step", [500, 1500])
def test_pytorch_model_bin_is_averaged_with_safetensors(tmp_path, step):
    states = save_checkpoints(tmp_path / "run", ["1GB"] * 3)
    checkpoint = tmp_path / f"run/checkpoint-{step}"
    torch.save(load_state(checkpoint), checkpoint / "pytorch_model.bin")
    (checkpoint / "model.safetensors").unlink()
    average_checkpoints(tmp_path / "run", tmp_path / "average")
    assert_is_mean(load_state(tmp_path / "average"), states)


def test_average_of_trainer_run_has_tokenizer_and_no_training_state(tmp_path, run_cli):
    run_trainer(tmp_path / "run", lr_scheduler_type="constant")
    hashes = hash_files(tmp_path / "run")
    output = tmp_path / "average"
    result = run_cli("average", tmp_path / "run", "--out", output, "--weights", "sqrt", "--json")
    members = result.json["members"]
    assert [member["step"] for member in members] == [4, 8, 12]
    assert lrkit.parse(result.json["schedule"]) == lrkit.constant(0.01).cooldown(4, 8, "sqrt")
    states = [load_state(member["path"]) for member in members]
    assert_is_mean(load_state(output), states, [member["weight"] for member in members])
    assert transformers.AutoTokenizer.from_pretrained(output).convert_tokens_to_ids("b") == 1
    assert json.loads((output / "lrkit_average.json").read_text())["members"] == members
    assert not [*output.glob("*.pt*"), *output.glob("*state*"), *output.glob("checkpoint-*")]
    assert hash_files(tmp_path / "run") == hashes


def test_rates_come_from_trainer_log(tmp_path):
    run_trainer(tmp_path / "run", lr_scheduler_type="linear")
    result = average_checkpoints(tmp_path / "run", tmp_path / "average")
    expected = lrkit.linear(0.01, total=12)(range(4, 12)).reshape(2, 4).mean(1)
    assert [interval.lr for interval in result.intervals] == pytest.approx(expected)


@pytest.mark.parametrize("save_only_model", [False, True])
def test_schedule_comes_from_lrkit_scheduler_state(tmp_path, save_only_model):
    from lrkit.transformers import ScheduleCallback

    callback = ScheduleCallback("inverse_sqrt(0.01, warmup=2)")
    run_trainer(tmp_path / "run", [callback], save_only_model=save_only_model)
    result = average_checkpoints(tmp_path / "run", tmp_path / "average")
    expected = lrkit.inverse_sqrt(0.01, warmup=2)([3, 4, 8]) * [1, 2 / 3, 1 / 3]
    assert lrkit.parse(result.schedule)([3, 4, 8]) == pytest.approx(expected)


def test_models_in_subdirectories_and_extra_files_are_averaged(tmp_path):
    save_checkpoints(tmp_path / "run", ["1GB"] * 3)
    names = ["2_Dense/model.safetensors", "value_head.safetensors"]
    for value, step in enumerate((500, 1000, 1500)):
        checkpoint = tmp_path / f"run/checkpoint-{step}"
        for directory_name in ("1_Pooling", "2_Dense"):
            (checkpoint / directory_name).mkdir()
            (checkpoint / directory_name / "config.json").write_text("{}")
        for name in names:
            save_file({"weight": torch.tensor([float(value)])}, checkpoint / name)
        torch.save({"weight": torch.tensor([float(value)])}, checkpoint / "projector.bin")
    average_checkpoints(tmp_path / "run", tmp_path / "average")
    assert [load_file(tmp_path / "average" / name)["weight"].item() for name in names] == [1, 1]
    assert torch.load(tmp_path / "average/projector.bin")["weight"].item() == 1
    assert (tmp_path / "average/1_Pooling/config.json").exists()


def test_model_directory_with_checkpoints_is_ambiguous_among_several_paths(tmp_path):
    for name in ("a", "b"):
        save_checkpoints(tmp_path / name, ["1GB"] * 3)
        create_language_model().save_pretrained(tmp_path / name)
    with pytest.raises(InputError, match="also contains checkpoints"):
        average_checkpoints([tmp_path / "a", tmp_path / "b"], tmp_path / "average")
    paths = [tmp_path / "a/config.json", tmp_path / "b/config.json"]
    assert len(average_checkpoints(paths, tmp_path / "average").members) == 2
    assert not list((tmp_path / "average").glob("checkpoint-*"))


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-1])


def update_config(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


@pytest.mark.parametrize(
    "pattern, damage_file, message",
    [
        ("model-00002*", lambda path: path.unlink(), r"'transformer.*model-00002.* is missing"),
        ("model-00002*", truncate_file, r"'transformer.*model-00002.* is truncated"),
        ("*.index.json", lambda path: path.write_text("{"), r"index\.json is truncated"),
        ("*.index.json", lambda path: path.unlink(), "checkpoint-1000 is not a checkpoint"),
        ("config.json", lambda path: update_config(path, n_head=4), "n_head is 4 in .*1000"),
        (
            "config.json",
            lambda path: update_config(path, quantization_config={"quant_method": "fp8"}),
            "1000/config.json has a quantization_config",
        ),
    ],
)
def test_damaged_checkpoint_is_rejected_only_if_selected(tmp_path, pattern, damage_file, message):
    save_checkpoints(tmp_path / "run")
    damage_file(next((tmp_path / "run/checkpoint-1000").glob(pattern)))
    hashes = hash_files(tmp_path)
    with pytest.raises(InputError, match=message):
        average_checkpoints(tmp_path / "run", tmp_path / "average")
    assert hash_files(tmp_path) == hashes
    assert average_checkpoints(tmp_path / "run", tmp_path / "average", last=1).members


def test_output_inside_checkpoint_or_named_as_one_is_rejected(tmp_path):
    save_checkpoints(tmp_path / "run", ["1GB"] * 3)
    (tmp_path / "link").symlink_to(tmp_path / "run/checkpoint-500")
    with pytest.raises(InputError, match="inside the checkpoint"):
        average_checkpoints(tmp_path / "run", tmp_path / "link/average")
    with pytest.raises(InputError, match="taken for a checkpoint"):
        average_checkpoints(tmp_path / "run", tmp_path / "run/checkpoint-2000")


def test_adapter_from_snapshots_of_tied_model_has_the_tensors_that_peft_saves(tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=1, fan_in_fan_out=True, trainable_token_indices=[1])
    model = peft.get_peft_model(create_language_model(), config)
    snapshots = Snapshots(tmp_path / "snapshots", every=1)
    for step in (1, 2):
        for parameter in model.parameters():
            parameter.data += parameter.requires_grad
        snapshots.update(model, step)
    average_checkpoints(tmp_path / "snapshots", tmp_path / "average")
    actual = load_file(tmp_path / "average/adapter_model.safetensors")
    assert actual.keys() == peft.get_peft_model_state_dict(model).keys()


def test_extra_weight_file_is_never_dropped_silently(tmp_path):
    save_checkpoints(tmp_path / "run", ["1GB"] * 3)
    checkpoint = tmp_path / "run/checkpoint-1500"
    (checkpoint / "model.onnx").write_bytes(b"graph")
    notes = average_checkpoints(tmp_path / "run", tmp_path / "average").notes
    assert "model.onnx is left out" in notes[0]
    head_path = checkpoint / "head.pt"
    torch.save({"weight": torch.ones(2)}, head_path)
    head_path.write_bytes(head_path.read_bytes()[:100])
    with pytest.raises(InputError, match=r"head\.pt is truncated"):
        average_checkpoints(tmp_path / "run", tmp_path / "second")
