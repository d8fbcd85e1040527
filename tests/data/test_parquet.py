"""Parquet shards of images, the cache of decoded images, and datasets from the Hub."""

import json

import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from pyarrow import parquet

from lrkit import InputError
from lrkit.data import load_dataset

SHARD_ROWS = {
    "train-00000-of-00002.parquet": range(15),
    "train-00001-of-00002.parquet": range(15, 30),
    "test-00000-of-00001.parquet": range(30, 40),
}
SCHEMA_METADATA = {
    "huggingface": json.dumps({"info": {"features": {"label": {"names": ["dark", "light"]}}}})
}


@pytest.fixture
def write_shards(encode_png):
    """A function that writes 40 images to a directory in the Hugging Face layout."""

    def write_image_shards(directory, pixels):
        directory.mkdir(parents=True, exist_ok=True)
        for file_name, rows in SHARD_ROWS.items():
            columns = {
                "img": [{"bytes": encode_png(pixels[row]), "path": "image.png"} for row in rows],
                "label": [row % 2 for row in rows],
            }
            parquet.write_table(pa.table(columns, metadata=SCHEMA_METADATA), directory / file_name)
        return directory

    return write_image_shards


@pytest.fixture
def shard_directory(tmp_path, monkeypatch, write_shards, image_pixels):
    """A directory of shards, with an empty cache in `tmp_path / "cache"`."""
    monkeypatch.setenv("LRKIT_CACHE", str(tmp_path / "cache"))
    return write_shards(tmp_path / "data", image_pixels)


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """An empty cache directory of the Hub client, which is set to offline mode."""
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return tmp_path


def test_shards_provide_splits_and_class_names(shard_directory, image_pixels):
    dataset = load_dataset(str(shard_directory))
    assert_array_equal(dataset.train.x, image_pixels[:30])
    assert_array_equal(dataset.test.x, image_pixels[30:])
    assert dataset.classes == ["dark", "light"]
    assert not dataset.notes


@pytest.mark.parametrize(
    "corrupt_bytes",
    [
        lambda contents: contents[:999],
        lambda contents: contents[:999] + b"\xff" * 9 + contents[1008:],
    ],
    ids=["truncated", "overwritten"],
)
def test_corrupt_cache_entry_is_ignored(shard_directory, tmp_path, corrupt_bytes):
    expected = load_dataset(str(shard_directory)).fingerprints
    (entry_path,) = (tmp_path / "cache").glob("*.npz")
    entry_path.write_bytes(corrupt_bytes(entry_path.read_bytes()))
    assert load_dataset(str(shard_directory)).fingerprints == expected


def test_changed_shards_invalidate_cache(shard_directory, write_shards, image_pixels):
    load_dataset(str(shard_directory))
    write_shards(shard_directory, 255 - image_pixels)
    assert_array_equal(load_dataset(str(shard_directory)).test.x, 255 - image_pixels[30:])


def test_truncated_shard_is_rejected(shard_directory):
    shard_path = shard_directory / "train-00001-of-00002.parquet"
    shard_path.write_bytes(shard_path.read_bytes()[:-20])
    with pytest.raises(InputError, match=r"train-00001-of-00002\.parquet is not a readable"):
        load_dataset(str(shard_directory))


def test_missing_shard_adds_note(shard_directory):
    (shard_directory / "train-00001-of-00002.parquet").unlink()
    assert "Only 1 of the 2 shards" in load_dataset(str(shard_directory)).notes[0]


def test_cifar_is_read_from_hub_cache(hub_cache, write_shards, image_pixels):
    repository = hub_cache / "datasets--uoft-cs--cifar10"
    commit_hash = "a" * 40
    write_shards(repository / "snapshots" / commit_hash / "plain_text", image_pixels)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit_hash)
    assert_array_equal(load_dataset("CIFAR-10").test.x, image_pixels[30:])


def test_failed_download_names_repository_and_data_parameter(hub_cache):
    with pytest.raises(InputError, match=r"Cannot download uoft-cs/cifar100.*`data`"):
        load_dataset("cifar100")


def test_cifar100_has_published_size_and_channel_means(shared_directory):
    dataset = load_dataset(str(shared_directory / "data" / "cifar100"))
    assert dataset.shape == (32, 32, 3)
    assert len(dataset.classes) == 100
    assert len(dataset.train.y) == 50_000
    channel_means = dataset.train.x.mean((0, 1, 2)) / 255
    assert channel_means == pytest.approx([0.5071, 0.4865, 0.4409], abs=0.004)
