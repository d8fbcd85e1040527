"""The time to read each data format into labeled arrays, compared with a baseline.

Every read runs in a new process, as `python data.py READER PATH`.
"""

import math
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from harness import print_row, print_section, run_python
from PIL import Image

from lrkit.data import load_dataset
from lrkit.data.images import MAX_IMAGE_SIZE

ROUND_COUNT = 2
NUMERIC_COLUMN_COUNT = 17
CATEGORY_COUNT = 20
IMAGE_CLASS_COUNT = 10
CSV_ROW_COUNTS = (1000, 100_000, 1_000_000)
PARQUET_ROW_COUNT = 1_000_000
#: The number, side length and format of the images in each directory.
IMAGE_CASES = ((500, 500, ".jpg"), (5000, 32, ".png"), (50_000, 32, ".png"))
TEXT_MEGABYTES = (1, 10)


def generate_table(row_count):
    """Return a table with 17 numeric columns, 2 categorical columns and a label."""
    rng = np.random.default_rng(0)
    columns = {
        f"x{index}": rng.normal(size=row_count).round(4) for index in range(NUMERIC_COLUMN_COUNT)
    }
    for name in ("a", "b"):
        categories = [f"{name}{index}" for index in range(CATEGORY_COUNT)]
        columns[name] = rng.choice(categories, row_count)
    columns["label"] = rng.choice(["yes", "no"], row_count)
    return pd.DataFrame(columns)


def write_images(directory, image_count, image_size, suffix):
    """Write upscaled noise, which is smooth and so compresses like a photograph."""
    rng = np.random.default_rng(0)
    for index in range(image_count):
        class_directory = directory / f"class{index % IMAGE_CLASS_COUNT}"
        class_directory.mkdir(parents=True, exist_ok=True)
        noise = Image.fromarray(rng.integers(256, size=(16, 16, 3), dtype=np.uint8))
        noise.resize((image_size, image_size)).save(class_directory / f"{index}{suffix}")


def read_with_lrkit(path):
    return load_dataset(str(path))


def read_with_pandas(path):
    frame = pd.read_csv(path) if path.suffix == ".csv" else pd.read_parquet(path)
    labels = pd.factorize(frame.pop("label"))
    return pd.get_dummies(frame).to_numpy(np.float32), labels


def read_with_pillow(directory):
    images = []
    for path in directory.glob("*/*"):
        image = Image.open(path).convert("RGB")
        if image.width > MAX_IMAGE_SIZE:
            image = image.resize((MAX_IMAGE_SIZE, MAX_IMAGE_SIZE))
        images.append(image)
    return np.stack(images)


def read_with_dictionary(path):
    """Encode characters with a dictionary lookup, as nanoGPT does."""
    text = path.read_text()
    vocabulary = {character: index for index, character in enumerate(sorted(set(text)))}
    return np.array([vocabulary[character] for character in text])


READERS = {
    "lrkit": read_with_lrkit,
    "pandas": read_with_pandas,
    "Pillow": read_with_pillow,
    "a dictionary": read_with_dictionary,
}


def compare_readers(case_name, path, baseline_name, cache_directory, clear_cache=True):
    """Report the best time of lrkit and of a baseline, and lrkit's peak memory."""
    best_seconds = dict.fromkeys([baseline_name, "lrkit"], math.inf)
    peak_memory = {}
    for _ in range(ROUND_COUNT):
        for reader_name in best_seconds:
            if clear_cache:
                shutil.rmtree(cache_directory, ignore_errors=True)
            process = run_python(
                __file__, reader_name, path, LRKIT_CACHE=os.fspath(cache_directory)
            )
            best_seconds[reader_name] = min(best_seconds[reader_name], float(process.output))
            peak_memory[reader_name] = process.memory
    print_row(case_name, best_seconds, peak_memory["lrkit"])


def benchmark_tables(directory, cache_directory):
    csv_path = directory / "table.csv"
    for row_count in CSV_ROW_COUNTS:
        generate_table(row_count).to_csv(csv_path, index=False)
        compare_readers(f"CSV, {row_count:,} rows of 20", csv_path, "pandas", cache_directory)
    parquet_path = directory / "table.parquet"
    generate_table(PARQUET_ROW_COUNT).to_parquet(parquet_path)
    case_name = f"Parquet, {PARQUET_ROW_COUNT:,} rows of 20"
    compare_readers(case_name, parquet_path, "pandas", cache_directory)


def benchmark_images(directory, cache_directory):
    for image_count, image_size, suffix in IMAGE_CASES:
        image_directory = directory / f"images-{image_count}"
        write_images(image_directory, image_count, image_size, suffix)
        case_name = f"{image_count:,} {suffix} files of {image_size}x{image_size}"
        compare_readers(case_name, image_directory, "Pillow", cache_directory)
    compare_readers(
        f"{case_name}, cached", image_directory, "Pillow", cache_directory, clear_cache=False
    )


def benchmark_text(directory, cache_directory):
    rng = np.random.default_rng(0)
    path = directory / "text.txt"
    for megabytes in TEXT_MEGABYTES:
        printable_ascii = rng.integers(32, 127, size=megabytes * 10**6, dtype=np.uint8)
        path.write_bytes(printable_ascii.tobytes())
        compare_readers(f"text, {megabytes} MB", path, "a dictionary", cache_directory)


def run_benchmarks():
    print_section("Reading data")
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        for benchmark in (benchmark_tables, benchmark_images, benchmark_text):
            benchmark(directory, directory / "cache")


def print_read_time(reader_name, path):
    start_time = time.perf_counter()
    READERS[reader_name](Path(path))
    print(time.perf_counter() - start_time)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print_read_time(*sys.argv[1:])
    else:
        run_benchmarks()
