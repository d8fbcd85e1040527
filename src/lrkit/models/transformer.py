"""A two-layer transformer with GPT-2's architecture, which predicts the next character."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lrkit.errors import InputError
from lrkit.models.preset import ModelPreset

DEFAULT_WIDTH = 64
_MAX_WIDTH = 2048
_MAX_OVERHEAD_BOUND_WIDTH = 128  # wider models are compute-bound
_LAYER_COUNT = 2
_HEAD_WIDTH = 16
_MLP_EXPANSION = 4

# Adam's optimal learning rate is inversely proportional to the width, up to a limit.
_PEAK_AT_DEFAULT_WIDTH = 0.01
_MAX_PEAK_SCALE = 2
_WARMUP = "10%"


class TransformerBlock(nn.Module):
    """Causal self-attention and an MLP, each with a preceding LayerNorm and a skip connection."""

    def __init__(self, width: int) -> None:
        super().__init__()
        # `attend` projects to queries, keys and values, and `mix` is the output projection. These
        # names are keys of stored snapshots.
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.mix = nn.Linear(width, width, bias=False)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, _MLP_EXPANSION * width, bias=False),
            nn.ReLU(inplace=True),
            nn.Linear(_MLP_EXPANSION * width, width, bias=False),
        )

    def forward(self, hidden_states: Tensor) -> Tensor:
        projections = self.attend(hidden_states).unflatten(-1, (3, -1, _HEAD_WIDTH))
        queries, keys, values = projections.transpose(1, 3).unbind(2)
        attention_output = F.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        hidden_states = hidden_states + self.mix(attention_output.transpose(1, 2).flatten(2))
        output: Tensor = hidden_states + self.mlp(hidden_states)
        return output


class CharacterTransformer(nn.Module):
    """A causal language model, which maps character indices to logits of each next character.

    Args:
        input_shape: The (context length,) of an example.
        class_count: The vocabulary size.
        width: The size of the hidden states.
    """

    def __init__(self, input_shape: tuple[int, ...], class_count: int, width: int) -> None:
        super().__init__()
        embedding_std = width**-0.5
        self.characters = nn.Embedding(class_count, width)
        self.positions = nn.Parameter(torch.randn(input_shape[0], width) * embedding_std)
        nn.init.normal_(self.characters.weight, std=embedding_std)
        self.blocks = nn.Sequential(*(TransformerBlock(width) for _ in range(_LAYER_COUNT)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, class_count))

    def forward(self, tokens: Tensor) -> Tensor:
        embeddings = self.characters(tokens.long()) + self.positions[: tokens.shape[1]]
        logits: Tensor = self.head(self.blocks(embeddings))
        return logits


def create_preset(width: int = DEFAULT_WIDTH) -> ModelPreset:
    """Return the preset of `transformer-WIDTH`.

    Raises:
        InputError: `width` is out of range, or is not a multiple of the head width.
    """
    if width % _HEAD_WIDTH != 0 or not 0 < width <= _MAX_WIDTH:
        raise InputError(
            f"The width in `model='transformer-{width}'` must be a multiple of {_HEAD_WIDTH}, from "
            f"{_HEAD_WIDTH} to {_MAX_WIDTH}."
        )
    peak_scale = min(DEFAULT_WIDTH / width, _MAX_PEAK_SCALE)
    peak = float(f"{_PEAK_AT_DEFAULT_WIDTH * peak_scale:.2g}")
    return ModelPreset(
        build=partial(CharacterTransformer, width=width),
        data_kinds=("text",),
        schedule=f'linear({peak}, warmup="{_WARMUP}")',
        peak=peak,
        warmup=_WARMUP,
        epochs=10,
        max_default_steps=2000,
        batch_size=32,
        optimizer="adamw",
        weight_decay=0.1,
        is_compute_bound=width > _MAX_OVERHEAD_BOUND_WIDTH,
    )
