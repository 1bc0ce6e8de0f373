"""The five headline networks give ONNX Runtime's answers, whichever algorithm runs them."""

import onnx
import pytest
from small_models import configs_in_use, error, expected, forced, image

import autotune
from autotune.graph import zoo
from autotune.kernels.registry import ALGORITHMS


@pytest.fixture(scope="module", params=["resnet50", "resnet18", "vgg16", "googlenet", "mobilenet_v2"])
def network(request, tmp_path_factory):
    model, path = zoo.build(request.param), tmp_path_factory.mktemp("network") / "model.onnx"
    feed = {model.graph.input[0].name: image(1, 3, 224, 224)}
    logits = expected(model, feed)
    onnx.save(model, path)
    del model
    yield path, autotune.tune(path, budget=0, db=path.with_suffix(".db")), feed, logits
    path.unlink()


@pytest.mark.parametrize("algorithm", [None, *ALGORITHMS])
def test_agrees_with_onnx_runtime(network, algorithm):
    path, plan, feed, logits = network
    with autotune.Session(path, forced(plan, algorithm) if algorithm else None) as session:
        assert error(session.run(None, feed)[0], logits) < 1e-4
        if algorithm:
            applies = [not ALGORITHMS[algorithm].refusal(layer.problem) for layer in plan.layers]
            assert [config.algorithm == algorithm for config in configs_in_use(session)] == applies
            assert any(applies)
