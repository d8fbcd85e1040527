"""Random crops and horizontal flips, applied to a whole batch of images on its device."""

import torch
from torch import Tensor
from torch.nn import functional as F

#: The pixels added to every side before a crop of the original size, by augmentation.
CROP_PADDING = {"light": 2, "crop": 4, "crop-flip": 4, "paper": 4}


def includes_flips(augmentation: str) -> bool:
    """Return whether `augmentation` flips images horizontally."""
    return augmentation not in ("none", "crop")


def crop_and_flip(
    images: Tensor, augmentation: str, is_flipped: Tensor, top: Tensor, left: Tensor
) -> Tensor:
    """Pad, crop and flip a batch in one gather of whole pixels, which preserves channels-last.

    Args:
        images: A batch of shape (images, channels, height, width).
        augmentation: A key of `CROP_PADDING`. "paper" pads with zeros, and the others reflect.
        is_flipped: For every image, 1 to flip it horizontally and 0 not to.
        top: For every image, the first row of the crop in the padded image.
        left: For every image, the first column of the crop in the padded image.

    Returns:
        A batch of the same shape.
    """
    image_count, channel_count, height, width = images.shape
    padding = CROP_PADDING[augmentation]
    can_reflect = augmentation != "paper" and min(height, width) > padding
    padded_images = F.pad(images, [padding] * 4, "reflect" if can_reflect else "constant")
    pixels = padded_images.permute(0, 2, 3, 1).reshape(-1, channel_count)

    image_indices = torch.arange(image_count, device=images.device)
    row_offsets = torch.arange(height, device=images.device)
    column_offsets = torch.arange(width, device=images.device)
    column_offsets = torch.where(is_flipped[:, None] > 0, column_offsets.flip(0), column_offsets)
    rows = (image_indices * (height + 2 * padding) + top)[:, None] + row_offsets
    columns = left[:, None] + column_offsets
    pixel_indices = rows[:, :, None] * (width + 2 * padding) + columns[:, None]

    crops = pixels.index_select(0, pixel_indices.flatten())
    return crops.view(image_count, height, width, channel_count).permute(0, 3, 1, 2)
