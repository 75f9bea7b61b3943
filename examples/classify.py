"""Name what a photograph shows, with one of timm's pretrained ResNets: python examples/classify.py PHOTO"""

import argparse
import sys

import numpy as np
from hub import model_file, read_json
from PIL import Image, ImageOps

import jitgrad as jg
import jitgrad.nn.functional as F
from jitgrad import nn
from jitgrad.errors import DeviceError

DEPTHS = {"resnet18": (2, 2, 2, 2), "resnet34": (3, 4, 6, 3)}
IMAGENET_NAMES = "microsoft/resnet-50"  # timm's files do not name ImageNet's classes, and this model's config does


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = nn.Identity()
        if stride > 1:
            self.downsample = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))

    def forward(self, x):
        return F.relu(self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))) + self.downsample(x))


class ResNet(nn.Module):
    def __init__(self, depths, classes):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(inputs, outputs), *[Block(outputs, outputs) for _ in range(depth - 1)])
            for inputs, outputs, depth in zip((64, 64, 128, 256), (64, 128, 256, 512), depths, strict=True)
        )
        self.fc = nn.Linear(512, classes)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.bn1(self.conv1(x))), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean(axis=(2, 3)))


def load_model(name, config):
    if config.get("architecture") not in DEPTHS:
        raise ValueError(f"{name} is not one of timm's {' or '.join(DEPTHS)} models")
    model = ResNet(DEPTHS[config["architecture"]], config["num_classes"])
    model.load_state_dict(jg.load(model_file(name, "model.safetensors")))
    return model.eval()


def class_names(config):
    """The names of the classes by number. There are none if they cannot be had."""
    if "label_names" in config or config["num_classes"] != 1000:
        return dict(enumerate(config.get("label_names", ())))
    try:
        names = read_json(IMAGENET_NAMES, "config.json")["id2label"]
    except FileNotFoundError as error:
        print(f"The classes are shown by number, since {error}", file=sys.stderr)
        return {}
    return {int(number): name for number, name in names.items()}


def read_photo(path, settings):
    """The upright photograph's centre as (height, width, 3) bytes, scaled as the model's settings ask."""
    with Image.open(path) as file:
        try:
            photo = ImageOps.exif_transpose(file)
        except OSError as error:
            raise ValueError(f"cannot read {path}: {error}") from None
    if photo.mode.startswith("I;16"):  # Pillow would clip these at 255
        photo = Image.fromarray((np.asarray(photo) >> 8).astype(np.uint8))
    photo = Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo.convert("RGBA")).convert("RGB")
    size = settings["input_size"][-1]
    half = min(photo.size) * settings["crop_pct"] / 2
    box = (photo.width / 2 - half, photo.height / 2 - half, photo.width / 2 + half, photo.height / 2 + half)
    return np.asarray(photo.resize((size, size), Image.Resampling[settings["interpolation"].upper()], box))


def main():
    parser = argparse.ArgumentParser(description="Name what photographs show.")
    parser.add_argument("photos", nargs="+", metavar="PHOTO")
    parser.add_argument("--model", default="timm/resnet18.a1_in1k", help="a name or a folder (default: %(default)s)")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="default: %(default)s")
    args = parser.parse_args()
    try:
        config = read_json(args.model, "config.json")
        model, settings = load_model(args.model, config).to(args.device), config["pretrained_cfg"]
        photos = [read_photo(path, settings) for path in args.photos]
    except KeyError as error:
        parser.error(f"the config.json of {args.model} lacks {error}")
    except (OSError, ValueError, DeviceError, Image.DecompressionBombError) as error:
        parser.error(str(error))
    names = class_names(config)
    mean, deviation = (jg.Tensor(settings[name], device=args.device) for name in ("mean", "std"))

    @jg.jit
    def likeliest(pixels):
        x = (pixels.astype(jg.float32) / 255 - mean) / deviation
        return F.softmax(model(x.permute_dims((2, 0, 1))[None])[0]).topk(min(5, config["num_classes"]))

    sys.stdout.reconfigure(errors="replace")
    for path, pixels in zip(args.photos, photos, strict=True):
        print(path)
        for chance, number in zip(*(part.tolist() for part in likeliest(pixels)), strict=True):
            print(f"{chance:7.1%}  {names.get(number, f'class {number}')}")


if __name__ == "__main__":
    main()
