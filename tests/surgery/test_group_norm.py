import numpy as np
import pytest
import torch

from deploycc.runtime.backends.onnxruntime import Session
from deploycc.surgery.passes import cpu_model


def exported(layer, x):
    shapes = ({0: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC},)
    return torch.onnx.export(layer.eval(), (x,), input_names=["x"], dynamic_shapes=shapes, opset_version=19).model_proto


@pytest.mark.parametrize("affine", [True, False])
def test_a_large_map_with_a_flat_part_keeps_pytorchs_precision(affine):
    torch.manual_seed(0)
    layer, x = torch.nn.GroupNorm(2, 16, affine=affine), torch.randn(2, 16, 200, 272) / 2 + torch.randn(2, 16, 1, 1)
    x[:, :, 150:] = x[:, :, :1, :1]
    for weight in layer.parameters():
        weight.data.normal_()
    (actual,) = Session(cpu_model(exported(layer, x))).run({"x": x.numpy()}).values()
    np.testing.assert_allclose(actual, layer(x).detach(), rtol=0, atol=2e-5)


def test_instance_norm_is_left_alone():
    assert cpu_model(exported(torch.nn.InstanceNorm2d(4, affine=True), torch.randn(2, 4, 5, 6))) is None
