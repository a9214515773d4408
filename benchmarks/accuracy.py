"""Train ours and stock torchvision with the same backbone, size, batch and steps; compare AP.

python benchmarks/accuracy.py DATA      a Roboflow COCO export with train/ and valid/
"""

import sys
import tempfile

from outside import STOCK, measure, steadydet, verdict

SHARED = ["--size", 320, "--batch", 2, "--steps", 300]


def main(data):
    with tempfile.TemporaryDirectory() as run:
        # One evaluation, at the end, so that ours cannot pick its best.
        options = ["--model", "mask-rcnn-r18", "--eval-every", 300, "--out", run, *SHARED]
        ours = measure(steadydet("train", "--data", data, *options)).result["metrics"]
    stock = measure([*STOCK, data, *SHARED]).result["metrics"]
    outcomes = [
        verdict(
            f"{kind} AP at least stock's: {ours[kind]['AP']:.3f} to {stock[kind]['AP']:.3f}",
            ours[kind]["AP"] >= stock[kind]["AP"],
        )
        for kind in ("bbox", "segm")
    ]
    return not all(outcomes)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
