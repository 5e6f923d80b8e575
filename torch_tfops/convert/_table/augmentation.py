"""Colours and warps, as Keras's random image layers use them."""

from typing import Any, Literal

from torch import Tensor

from torch_tfops.convert._recording import helper, torch
from torch_tfops.convert._table.registry import op
from torch_tfops.convert._table.state import without_gradient


@op("AdjustContrastv2")
def adjust_contrast(images: Tensor, factor: Tensor) -> Tensor:
    mean = images.mean([-3, -2], keepdim=True)
    return (images - mean) * factor + mean


@op("RGBToHSV")
@helper
def rgb_to_hsv(images: Tensor) -> Tensor:
    red, green, blue = images.unbind(-1)
    value = images.amax(-1)
    spread = value - images.amin(-1)
    width = 6 * torch.where(spread > 0, spread, 1)
    hue = torch.where(green == value, (blue - red) / width + 1 / 3, (red - green) / width + 2 / 3)
    hue = torch.where(red == value, (green - blue) / width, hue)
    saturation = torch.where(value > 0, spread, 0) / torch.where(value > 0, value, 1)
    return torch.stack([torch.where(hue < 0, hue + 1, hue), saturation, value], -1)


@op("HSVToRGB")
@helper
def hsv_to_rgb(images: Tensor) -> Tensor:
    hue, saturation, value = images.split(1, -1)
    ramps = [(6 * hue - 3).abs() - 1, 2 - (6 * hue - 2).abs(), 2 - (6 * hue - 4).abs()]
    return (1 - saturation + saturation * torch.cat(ramps, -1).clamp(0, 1)) * value


@op("AdjustHue")
@helper
def adjust_hue(images: Tensor, delta: Tensor) -> Tensor:
    """Only the hue is converted, so that colours with no positive part keep their range."""
    low, high = images.amin(-1, keepdim=True), images.amax(-1, keepdim=True)
    hue, ones = (rgb_to_hsv(images)[..., :1] + delta) % 1, torch.ones_like(low)
    return low + (high - low) * hsv_to_rgb(torch.cat([hue, ones, ones], -1))


@op("AdjustSaturation")
@helper
def adjust_saturation(images: Tensor, scale: Tensor) -> Tensor:
    hue, saturation, value = rgb_to_hsv(images).unbind(-1)
    return hsv_to_rgb(torch.stack([hue, (saturation * scale).clamp(0, 1), value], -1))


@op("ImageProjectiveTransformV2", "ImageProjectiveTransformV3")
@helper
def warp(
    images: Tensor,
    transforms: Tensor,
    size: list[int],
    fill: Any = 0,
    *,
    interpolation: Literal["NEAREST", "BILINEAR"],
    fill_mode: Literal["CONSTANT", "REFLECT", "WRAP", "NEAREST"],
) -> Tensor:
    count, height, width, _ = images.shape
    rows, columns = (torch.arange(n, device=images.device).float() for n in size)
    rows, t = rows[:, None], transforms.detach().float()[..., None, None].unbind(1)
    projection = t[6] * columns + t[7] * rows + 1
    x = folded((t[0] * columns + t[1] * rows + t[2]) / projection, width, fill_mode)
    y = folded((t[3] * columns + t[4] * rows + t[5]) / projection, height, fill_mode)
    batch = torch.arange(count, device=images.device)[:, None, None]
    fill = torch.as_tensor(fill, device=images.device).to(images.dtype)

    def read(y: Tensor, x: Tensor) -> Tensor:
        is_inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
        pixels = images[batch, y.long().clamp(0, height - 1), x.long().clamp(0, width - 1)]
        return torch.where(is_inside[..., None], pixels, fill)

    if interpolation == "NEAREST":  # halves round away from 0
        out = read(*[(at + at.sign() / 2).trunc() for at in (y, x)])
    else:
        top, left = y.floor(), x.floor()
        down, across = (y - top)[..., None], (x - left)[..., None]
        upper, lower = (
            (1 - across) * read(row, left) + across * read(row, left + 1) for row in (top, top + 1)
        )
        out = ((1 - down) * upper + down * lower).to(images.dtype)
    out = torch.where(projection[..., None] == 0, fill, out)
    return without_gradient(out, "TensorFlow's gradient of a warp is only the inverse warp")


def folded(at: Tensor, size: int, mode: str) -> Tensor:
    """Brings positions into an image."""
    if mode == "REFLECT":
        turned = at % (2 * size)
        at = torch.where(turned >= size, 2 * size - turned - 1, turned)
    elif mode == "WRAP":
        turns = (at / max(size - 1, 1)).trunc()
        at = at - size * torch.where(at < 0, turns - 1, turns * (at > size - 1))
    return at if mode == "CONSTANT" else at.clamp(0, size - 1)
