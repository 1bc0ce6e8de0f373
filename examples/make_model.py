"""Write a small image classifier, and some files to try it on, into a folder.

    python examples/make_model.py build/tutorial

The weights are random, so the model's speed is real and its answers mean nothing.
"""

import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

IMAGE_SHAPE = (3, 64, 64)
CLASSES = ["bird", "cat", "dog", "fish"]
# Each convolution's name, output channels, kernel size and stride.
CONVOLUTIONS = [("stem", 32, 3, 2), ("body", 64, 3, 1), ("head", len(CLASSES), 1, 1)]


def classifier(random):
    """Three convolutions, each followed by a ReLU, and then the mean of each channel."""
    nodes = []
    weights = []
    tensor = "image"
    channels = IMAGE_SHAPE[0]
    for name, out_channels, kernel, stride in CONVOLUTIONS:
        shape = (out_channels, channels, kernel, kernel)
        values = random.normal(scale=np.sqrt(2 / np.prod(shape[1:])), size=shape)
        weights.append(numpy_helper.from_array(values.astype(np.float32), f"{name}.weight"))
        window = {"strides": [stride] * 2, "pads": [kernel // 2] * 4}
        nodes.append(helper.make_node("Conv", [tensor, f"{name}.weight"], [f"{name}.sum"], name, **window))
        nodes.append(helper.make_node("Relu", [f"{name}.sum"], [f"{name}.out"]))
        tensor = f"{name}.out"
        channels = out_channels
    nodes.append(helper.make_node("GlobalAveragePool", [tensor], ["pooled"], "pool"))
    nodes.append(helper.make_node("Flatten", ["pooled"], ["logits"]))

    image = helper.make_tensor_value_info("image", TensorProto.FLOAT, ["batch", *IMAGE_SHAPE])
    logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", len(CLASSES)])
    graph = helper.make_graph(nodes, "classifier", [image], [logits], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def main(folder):
    random = np.random.default_rng(0)
    (folder / "photos").mkdir(parents=True, exist_ok=True)
    onnx.save(classifier(random), folder / "model.onnx")
    np.save(folder / "samples.npy", random.standard_normal((4, *IMAGE_SHAPE), np.float32))
    np.save(folder / "calibration.npy", random.standard_normal((64, *IMAGE_SHAPE), np.float32))
    (folder / "labels.txt").write_text("\n".join(CLASSES) + "\n")
    for colour in "orange", "teal":
        Image.new("RGB", (120, 90), colour).save(folder / "photos" / f"{colour}.jpg")
    print(f"Wrote model.onnx, samples.npy, calibration.npy, labels.txt and photos/ in {folder}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
