"""The Canny example against scikit-image, and its handling of files and options."""

import numpy as np
import pytest
import skimage.data
import skimage.feature
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image
from scipy import ndimage
from skimage.color import rgb2gray

import jitgrad as jg
from examples import canny
from jitgrad.settings import current_options

EIGHT_WAYS = np.ones((3, 3), bool)
COLOUR = skimage.data.astronaut()[20:110, 160:280]
GREY = skimage.data.camera()[60:150, 160:280]


def f1(found, expected):
    """A pixel counts as matched if the other picture has an edge within one pixel of it."""
    precision = ndimage.binary_dilation(expected, EIGHT_WAYS)[found].mean()
    recall = ndimage.binary_dilation(found, EIGHT_WAYS)[expected].mean()
    return 2 * precision * recall / (precision + recall)


def run(directory, *arguments):
    canny.main(["--output-dir", str(directory / "out"), "--device", current_options().device, *map(str, arguments)])
    with Image.open(directory / "out" / "edges.png") as picture:
        return np.asarray(picture) > 0


@pytest.mark.parametrize(
    ("name", "sigma", "low", "high"),
    [("astronaut", 1, 0.1, 0.2), ("coffee", 2.5, 0.03, 0.1), ("chelsea", 0, 0.2, 0.5), ("coins", 1.4, 0, 0.3)],
)
def test_photographs_match_scikit_image(tmp_path, name, sigma, low, high):
    photograph = getattr(skimage.data, name)()
    Image.fromarray(photograph).save(tmp_path / "in.png")
    found = run(tmp_path, "--input", tmp_path / "in.png", "--sigma", sigma, "--low", low, "--high", high)
    expected = skimage.feature.canny(
        rgb2gray(photograph) if photograph.ndim == 3 else photograph / 255, sigma, low, high
    )
    assert f1(found, expected) >= 0.95
    assert (found != expected).mean() < 1e-3  # only ties may fall the other way


def test_the_test_image_gives_a_picture_of_each_stage(tmp_path):
    assert f1(run(tmp_path, "--use-test-image"), skimage.feature.canny(skimage.data.camera())) >= 0.95
    assert {path.stem for path in (tmp_path / "out").iterdir()} == {"grey", "blurred", "gradient", "thinned", "edges"}


@pytest.mark.parametrize(("shape", "sigma"), [((1, 1), 1), ((2, 9), 1), ((9, 1), 1), ((3, 3), 1), ((7, 5), 3)])
def test_tiny_images(shape, sigma):
    image = np.random.default_rng(1).random(shape, np.float32)
    assert_array_equal(canny.canny(image, sigma, 0.0, 0.01).numpy(), skimage.feature.canny(image, sigma, 0.0, 0.01))


@pytest.mark.parametrize("density", [0.3, 0.42, 0.6])
def test_hysteresis_keeps_exactly_the_components_with_a_strong_pixel(density):
    random = np.random.default_rng(0)
    weak = random.random((131, 77)) < density  # near 0.41, components wind through the whole picture
    strong = weak & (random.random(weak.shape) < 0.002)
    labels, _ = ndimage.label(weak, EIGHT_WAYS)
    found = jg.jit(canny.hysteresis)(weak.astype(np.float32) + strong, 1.0, 2.0)
    assert_array_equal(found.numpy(), np.isin(labels, labels[strong]))


PALETTE = Image.fromarray(COLOUR).quantize(64)
DEEP = GREY.astype(np.uint16) * 256 + 77
FILES = {
    "grey.png": (Image.fromarray(GREY), GREY / 255),
    "bilevel.png": (Image.fromarray(GREY > 100), GREY > 100),
    "rgb.png": (Image.fromarray(COLOUR), rgb2gray(COLOUR)),
    "rgba.png": (Image.fromarray(np.dstack([COLOUR, GREY])), 1 - (1 - rgb2gray(COLOUR)) * GREY / 255),
    "palette.gif": (PALETTE, rgb2gray(np.reshape(PALETTE.getpalette(), (-1, 3))[np.asarray(PALETTE)] / 255)),
    "cmyk.tiff": (Image.fromarray(COLOUR).convert("CMYK"), rgb2gray(COLOUR)),
    "deep.png": (Image.fromarray(DEEP), DEEP / 65535),
    "deep.pgm": (Image.fromarray(DEEP), DEEP / 65535),
    "big-endian.tiff": (Image.fromarray(DEEP.astype(">u2")), DEEP / 65535),
    "float.tiff": (Image.fromarray(GREY / np.float32(255)), GREY / 255),
}


@pytest.mark.parametrize("name", FILES)
def test_kinds_of_file(tmp_path, name):
    picture, expected = FILES[name]
    picture.save(tmp_path / name)
    with Image.open(tmp_path / name) as opened:
        grey = canny.to_grey(opened)
    assert grey.dtype == np.float32
    assert_allclose(grey, expected, atol=1e-6)


def test_a_rotated_photograph_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # to be shown turned clockwise
    Image.fromarray(np.rot90(GREY)).save(tmp_path / "in.jpg", exif=exif, quality=100)
    assert f1(run(tmp_path, "--input", tmp_path / "in.jpg"), skimage.feature.canny(GREY)) >= 0.95


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "--input --use-test-image is required"),
        ("--input absent.png", "cannot read absent.png: No such file"),
        ("--input text.png", "cannot read text.png: cannot identify"),
        ("--input cut.png", "cannot read cut.png: image file is truncated"),
        ("--input .", "cannot read ."),
        ("--input whole.png --output-dir text.png", "cannot write to text.png"),
        ("--use-test-image --sigma -1", "--sigma: expected a number from 0 up"),
        ("--use-test-image --high nan", "--high: expected a number from 0 up"),
        ("--use-test-image --low much", "--low: expected a number from 0 up"),
        ("--use-test-image --low 0.5", "must not be above --high"),
    ],
)
def test_errors_take_one_line(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(GREY).save("whole.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "whole.png").read_bytes()[:500])
    (tmp_path / "text.png").write_text("no picture")
    with pytest.raises(SystemExit, match="2"):
        canny.main(arguments.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
