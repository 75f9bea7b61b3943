"""The classifier, on a model in a folder and on photographs as cameras and editors save them."""

import json
import sys

import numpy as np
import pytest

import jitgrad as jg
from jitgrad.settings import current_options

pytest.importorskip("huggingface_hub")
classify = pytest.importorskip("examples.classify")
Image = classify.Image

SETTINGS = {"input_size": [3, 32, 32], "crop_pct": 0.9, "interpolation": "bicubic", "mean": [0.5] * 3, "std": [0.2] * 3}
GREY = np.random.default_rng(0).integers(0, 256, (50, 70), np.uint8)


def run(monkeypatch, *flags):
    monkeypatch.setattr(sys, "argv", ["classify.py", "--device", current_options().device, *map(str, flags)])
    classify.main()


def test_it_prints_the_models_likeliest_classes(tmp_path, monkeypatch, capsys):
    jg.manual_seed(0)
    names, model = ["cat", "dog", "żubr"], classify.ResNet((1, 1, 1, 1), 3).eval()
    monkeypatch.setitem(classify.DEPTHS, "resnet10", (1, 1, 1, 1))
    config = {"architecture": "resnet10", "num_classes": 3, "label_names": names, "pretrained_cfg": SETTINGS}
    (tmp_path / "config.json").write_text(json.dumps(config, ensure_ascii=False), "utf-8-sig")
    model.fc.bias = jg.nn.Parameter([0.0, -2.0, 1.0])
    jg.save(tmp_path / "model.safetensors", model.state_dict())
    Image.fromarray(GREY).save(photo := tmp_path / "photo.png")
    run(monkeypatch, photo, "--model", tmp_path)

    pixels = (classify.read_photo(photo, SETTINGS).astype(np.float32) / 255 - 0.5) / 0.2
    weights = np.exp(jg.jit(model)(pixels.transpose(2, 0, 1)[None]).numpy()[0])
    printed = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    assert [name for _, name in printed] == ["żubr", "cat", "dog"]
    chances = [float(chance.rstrip("%")) for chance, _ in printed]
    np.testing.assert_allclose(chances, 100 * weights[[2, 0, 1]] / weights.sum(), atol=0.051)


def turned(path):
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(np.rot90(GREY)).save(path, exif=exif)


@pytest.mark.parametrize(
    "save",
    [
        turned,
        lambda path: Image.fromarray(GREY.astype(np.uint16) * 257).save(path),
        lambda path: Image.fromarray(GREY).convert("RGBA").save(path),
        lambda path: Image.fromarray(GREY).convert("P").save(path),
        lambda path: Image.fromarray(GREY).convert("CMYK").save(path, "tiff"),
    ],
    ids=["turned", "16 bits", "alpha", "palette", "cmyk"],
)
def test_a_photograph_is_the_same_however_it_was_saved(tmp_path, save):
    Image.fromarray(GREY).convert("RGB").save(clean := tmp_path / "clean.png")
    save(other := tmp_path / "other.png")
    np.testing.assert_array_equal(classify.read_photo(other, SETTINGS), classify.read_photo(clean, SETTINGS))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "has no config.json"),
        ("{}", "is not one of timm's resnet18"),
        ("[]", "is not a JSON object"),
        ('{"architecture": "resnet18"}', "lacks 'num_classes'"),
    ],
)
def test_a_wrong_folder_is_named(tmp_path, monkeypatch, capsys, config, message):
    if config:
        (tmp_path / "config.json").write_text(config)
    with pytest.raises(SystemExit):
        run(monkeypatch, "photo.png", "--model", tmp_path)
    assert message in capsys.readouterr().err
