"""Run a PyTorch module through `torch.compile`, and then tune it and run it as a Session."""

import torch
from torch import nn

import autotune

model = nn.Sequential(
    nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()
).eval()
images = torch.randn(1, 3, 64, 64)

with torch.no_grad():
    expected = model(images)
    fast = torch.compile(model, backend="autotune")
    torch.testing.assert_close(fast(images), expected)
    print("torch.compile agrees with PyTorch")

plan = autotune.tune(model, example_inputs=(images,), budget=5)
session = autotune.Session(model, plan, example_inputs=(images,))
[features] = session.run(None, {session.get_inputs()[0].name: images})
torch.testing.assert_close(torch.from_numpy(features), expected)
print("The tuned Session agrees with PyTorch")
