"""Training on a CUDA device, with the eager and the compiled step."""

import numpy as np
import pytest
import torch

from lrkit.training import Machine, Settings, train


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA device")
@pytest.mark.parametrize(("model", "is_compiled"), [("quick-16", False), ("wrn-10-1", True)])
def test_image_model_learns_on_gpu(tmp_path, model, is_compiled):
    labels = np.arange(600) % 2
    noise = np.random.default_rng(0).integers(128, size=(600, 16, 16, 3))
    images = noise + 100 * labels[:, None, None, None]
    data_path = tmp_path / "images.npz"
    np.savez(data_path, x=images.astype(np.uint8), y=labels)
    settings = Settings(
        data_path, model=model, schedule="sgdr(0.05, cycles=2)", epochs=10, batch_size=50
    )
    record = train(tmp_path / "run", settings, Machine(compile=is_compiled))
    assert torch.cuda.get_device_name() in record["engine"]
    assert record["results"]["ensemble_error"] < 10
