import json

import numpy as np
import pytest

from rgbtdet.bench.inputs import random_frames, random_model
from rgbtdet.infer.engine import Engine, Limits
from rgbtdet.infer.export import export
from rgbtdet.model.config import PRESETS
from rgbtdet.model.speed import Speed

from helpers import CPU, small

# Standard operators that TensorRT's ONNX parser lists as supported.
TENSORRT = """
Abs Add And AveragePool BatchNormalization Cast Clip Concat Constant Conv ConvTranspose Div Einsum Equal Erf Exp
Expand Gather GatherND Gemm Greater GridSample Identity InstanceNormalization IsInf IsNaN LayerNormalization Less
MatMul Max MaxPool Min Mul Neg NonMaxSuppression Not Or Pad Pow Reciprocal ReduceL2 ReduceMax ReduceMean ReduceMin
ReduceSum Relu Reshape Resize Shape Sigmoid Slice Softmax Split Sqrt Squeeze Sub Tanh Tile TopK Transpose Unsqueeze
Where
"""
SLOW = [pytest.param(name, "both", marks=pytest.mark.slow) for name in ("qa2fdet", "coxnet", "coxnet-p2", "hybrid")]


@pytest.mark.parametrize(("name", "modality"), [("hybrid-lite", "thermal"), ("baseline", "both"), *SLOW])
def test_onnx_runtime_gives_the_references_boxes(tmp_path, name, modality):
    runtime = pytest.importorskip("onnxruntime")
    model = random_model(small(name, modality=modality, size=(100, 72), strides=PRESETS[name].strides))
    assert set(export(model, tmp_path / "a.onnx", 0.05)["operators"]) <= set(TENSORRT.split())
    session, frames = runtime.InferenceSession(tmp_path / "a.onnx"), random_frames(model.config, 1, CPU)
    given = {view: getattr(frames, view).movedim(1, -1).numpy() for view in model.config.views}
    boxes, scores, labels = session.run(None, given)
    [expected] = Engine(model, Speed(CPU, backend="reference")).search(frames, Limits(0.05)).frames()
    assert len(expected) > 3
    np.testing.assert_allclose(np.c_[boxes, 100 * scores, labels], expected.numpy() * (1, 1, 1, 1, 100, 1), atol=0.1)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == list(model.config.classes)
    assert b"site-packages" not in (tmp_path / "a.onnx").read_bytes()
