"""Find the edges in a photograph by Canny's method, as one compiled function, and write a picture of each stage.

python examples/canny.py --input photo.jpg --output-dir edges
"""

import argparse
import contextlib
import math
from pathlib import Path

import numpy as np
import skimage.data
from PIL import Image, ImageOps

import jitgrad as jg
import jitgrad.nn.functional as F
from jitgrad.errors import DeviceError

LUMINANCE = np.float32([0.2125, 0.7154, 0.0721])  # of red, green and blue, as scikit-image weighs them
WORD_BITS = 32
STEPS_A_PASS = 8  # enough that the rest of a pass costs little, and few enough to compile quickly


def neighbours(image):
    """A function `at(down, right)`: the neighbour at that offset of every pixel that is not on the border."""
    height, width = image.shape
    return lambda down, right: image[1 + down : height - 1 + down, 1 + right : width - 1 + right]


def blur(image, sigma):
    """A Gaussian blur, one axis after the other. Near the border it averages only the pixels that exist."""
    radius = int(min(4 * sigma + 0.5, max(image.shape)))
    if radius == 0:
        return image
    taps = jg.exp(-0.5 * (jg.arange(-radius, radius + 1) / sigma) ** 2)

    def along_rows(plane):
        return F.conv2d(plane[None], taps.reshape((1, 1, 1, -1)), padding=(0, radius))[0]

    def along_columns(plane):
        return F.conv2d(plane[None], taps.reshape((1, 1, -1, 1)), padding=(radius, 0))[0]

    coverage = along_columns(jg.ones_like(image[:, :1])) * along_rows(jg.ones_like(image[:1]))
    return along_columns(along_rows(image)) / coverage


def sobel(image):
    """The slopes downwards and to the right. A sharp step from 0 to 1 has slope 4."""
    at = neighbours(jg.pad(image, 1, mode="edge"))
    down = (at(1, -1) - at(-1, -1)) + 2 * (at(1, 0) - at(-1, 0)) + (at(1, 1) - at(-1, 1))
    right = (at(-1, 1) - at(-1, -1)) + 2 * (at(0, 1) - at(0, -1)) + (at(1, 1) - at(1, -1))
    return down, right


def thin(strength, down, right):
    """Keep the strength where it peaks across the edge, and make it 0 elsewhere and on the border."""
    if min(strength.shape) < 3:
        return jg.zeros_like(strength)
    at, down, right = neighbours(strength), down[1:-1, 1:-1], right[1:-1, 1:-1]
    steep, main_diagonal = abs(down) > abs(right), (down > 0) == (right > 0)
    slant = jg.minimum(abs(down), abs(right)) / jg.maximum(abs(down), abs(right))

    def one_step(sign):  # along the slope, which lands between a side neighbour and a corner neighbour
        side = jg.where(steep, at(sign, 0), at(0, sign))
        corner = jg.where(main_diagonal, at(sign, sign), jg.where(steep, at(sign, -sign), at(-sign, sign)))
        return corner * slant + side * (1 - slant)

    here = at(0, 0)
    return jg.pad(jg.where((one_step(1) <= here) & (one_step(-1) <= here), here, 0), 1)


def hysteresis(thinned, low, high):
    """The pixels that reach `low` and are joined, through others that do, to one that reaches `high`.

    Edges grow by a pixel a step, and a photograph can need hundreds of steps. So they are kept as one bit a pixel, in
    bands of 32 rows to a word: a 1080p picture is then 260 KB, which stays in the cache. Each pass of the loop carries
    edges over into the bands above and below, and then takes several steps within the bands.
    """
    height, width = thinned.shape
    bits = (1 << jg.arange(WORD_BITS, dtype=jg.uint32))[:, None]
    bands = jg.pad(thinned, ((0, -height % WORD_BITS), (0, 0))).reshape((-1, WORD_BITS, width))
    weak, strong = (
        jg.where((bands >= limit) & (bands > 0), bits, 0).sum(axis=1, dtype=jg.uint32) for limit in (low, high)
    )

    def widened(words, down):
        at = neighbours(jg.pad(words, 1))
        return at(down, -1) | at(down, 0) | at(down, 1)

    def grow(state):
        edges, _ = state
        grown = edges | weak & (widened(edges, -1) >> (WORD_BITS - 1) | widened(edges, 1) << (WORD_BITS - 1))
        for _ in range(STEPS_A_PASS):
            wide = widened(grown, 0)
            grown = weak & (wide | wide << 1 | wide >> 1)
        return grown, jg.any(grown != edges)

    edges, _ = jg.while_loop(lambda state: state[1], grow, (strong, jg.asarray(True)))
    return (edges[:, None] & bits != 0).reshape((-1, width))[:height]


@jg.jit
def stages(image, sigma=1.0, low=0.1, high=0.2):
    """Every stage by name, for a float32 grey image scaled to 0..1. The last, "edges", is boolean."""
    blurred = blur(image, sigma)
    down, right = sobel(blurred)
    strength = jg.sqrt(down * down + right * right)
    thinned = thin(strength, down, right)
    edges = hysteresis(thinned, low, high)
    return {"grey": image, "blurred": blurred, "gradient": strength, "thinned": thinned, "edges": edges}


@jg.jit
def canny(image, sigma=1.0, low=0.1, high=0.2):
    """The edges alone, which leaves the compiler free to store none of the other stages."""
    return stages(image, sigma, low, high)["edges"]


def to_grey(picture):
    """A Pillow image as float32 from 0 to 1: upright, and on white where it is transparent."""
    picture = ImageOps.exif_transpose(picture)
    if picture.mode == "F" or picture.mode.startswith("I"):  # deep greys, which `convert` would clip to 8 bits
        pixels = np.asarray(picture, np.float32)
        return pixels if picture.mode == "F" else pixels / (2**16 - 1 if pixels.max() < 2**16 else 2**31 - 1)
    pixels = np.asarray(picture.convert("RGBA"), np.float32) / 255
    opacity = pixels[..., 3]
    return (pixels[..., :3] * LUMINANCE).sum(axis=-1) * opacity + (1 - opacity)


def non_negative(text):
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number from 0 up, not {text!r}")


class Parser(argparse.ArgumentParser):
    def error(self, message):  # one line, without the usage
        self.exit(2, f"{self.prog}: error: {message}\n")


def main(arguments=None):
    parser = Parser(description="Find the edges in a photograph, and write a picture of each stage.")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--input", type=Path, metavar="PHOTO", help="any picture that Pillow reads")
    source.add_argument("--use-test-image", action="store_true", help="use scikit-image's cameraman")
    parser.add_argument("--output-dir", type=Path, default="canny_output", metavar="DIR", help="default: %(default)s")
    parser.add_argument("--sigma", type=non_negative, default=1.0, help="the blur's width in pixels (default: 1)")
    parser.add_argument("--low", type=non_negative, default=0.1, help="the slope that continues an edge (default: 0.1)")
    parser.add_argument("--high", type=non_negative, default=0.2, help="the slope that starts an edge (default: 0.2)")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="default: %(default)s")
    args = parser.parse_args(arguments)
    if args.low > args.high:
        parser.error(f"--low ({args.low}) must not be above --high ({args.high})")

    try:
        with Image.fromarray(skimage.data.camera()) if args.use_test_image else Image.open(args.input) as picture:
            image = to_grey(picture)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:  # what Pillow's readers raise
        parser.error(f"cannot read {args.input}: {getattr(error, 'strerror', None) or error}")

    try:
        with jg.options(device=args.device):
            results = stages(image, args.sigma, args.low, args.high)
    except DeviceError as error:
        parser.error(str(error))
    try:
        args.output_dir.mkdir(parents=True, exist_ok=True)
        for name, stage in results.items():
            pixels = np.nan_to_num(stage.numpy().astype(np.float32)).clip(0, 1)
            Image.fromarray((255 * pixels).round().astype(np.uint8)).save(args.output_dir / f"{name}.png")
            print(f"wrote {args.output_dir / name}.png")
    except OSError as error:
        parser.error(f"cannot write to {args.output_dir}: {error.strerror or error}")


if __name__ == "__main__":
    main()
