"""Fill a code cache for every CPU that has a plan, as a pipeline would, and then serve from it as an image would.

python examples/build_for_fleet.py model.onnx samples.npy
"""

import os
import subprocess
import sys

import numpy as np

import autotune

model, samples = sys.argv[1], np.load(sys.argv[2])

# Once on each kind of machine.
autotune.tune(model, budget=0, batch_size=len(samples)).save("plans/")

# In the pipeline, which a stale plan stops here.
command = ["autotune", "compile", model, "--plan", "plans", "--strict", "-o", "compiled"]
subprocess.run([sys.executable, "-m", *command], check=True)

# In the image, where nothing is compiled.
os.environ["AUTOTUNE_HOME"] = "compiled"
session = autotune.Session(model, "plans", strict=True)
[logits] = session.run(None, {session.get_inputs()[0].name: samples})
for best in logits.argmax(axis=1):
    print(f"class {best}")
