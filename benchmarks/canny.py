"""The Canny example at 1080p beside OpenCV's blur and Canny: `python -m benchmarks.canny`.

OpenCV gets the picture as bytes, which is its fastest input, and the same sigma and thresholds.
"""

import time
from functools import partial

import cv2
import numpy as np
import skimage

import jitgrad as jg
from benchmarks.worker import typical
from examples.canny import canny

PHOTOGRAPHS = ("astronaut", "coffee", "chelsea")
SIGMA, LOW, HIGH = 1.0, 0.1, 0.2
TURNS, CALLS = 10, 20


def opencv(picture: np.ndarray) -> np.ndarray:
    side = 2 * int(4 * SIGMA + 0.5) + 1
    return cv2.Canny(cv2.GaussianBlur(picture, (side, side), SIGMA), 255 * LOW, 255 * HIGH, L2gradient=True)


def main() -> None:
    for name in PHOTOGRAPHS:
        grey = skimage.transform.resize(skimage.color.rgb2gray(getattr(skimage.data, name)()), (1080, 1920))
        calls = (
            partial(canny, jg.Tensor(grey, dtype=jg.float32).realize(), SIGMA, LOW, HIGH),
            partial(opencv, skimage.img_as_ubyte(grey)),
        )
        samples: tuple[list[float], ...] = [], []
        for _ in range(TURNS):
            for call, times in zip(calls, samples, strict=True):
                time.sleep(0.05)  # until the other's threads have gone idle
                for _ in range(CALLS):
                    start = time.perf_counter()
                    call()
                    times.append(time.perf_counter() - start)
        ours, theirs = (1e3 * typical(times) for times in samples)
        print(f"{name:<10} jitgrad {ours:.2f} ms, OpenCV {theirs:.2f} ms: {theirs / ours:.2f}x")


if __name__ == "__main__":
    main()
