"""For the CPU: let a linear layer read pooled RoIs with their channels last, which is how they are pooled.

Before:  RoIAlign -> Reshape -> Gemm(w)
After:   RoIAlign -> Transpose -> Reshape -> Gemm(w with its columns reordered)

The op's body ends in the opposite Transpose, and ONNX Runtime removes the two. Q/DQ may stand before the Gemm.
"""

import onnx_graphsurgeon as gs

from deploycc.ops import PyramidRoiAlign
from deploycc.ops.nodes import op_of
from deploycc.precision import layers


def flatten_channels_last(graph: gs.Graph) -> None:
    results = {tensor.name for tensor in graph.outputs}
    for node in list(graph.nodes):
        if not isinstance(op := op_of(node), PyramidRoiAlign) or op.mode != "average":
            continue
        chain = [node.outputs[0]]
        for operator in ("Reshape", "QuantizeLinear", "DequantizeLinear", "Gemm"):
            chain.append(layers.after(chain[-1], operator))
        pooled, flat, *_, rows, product = chain
        if flat is pooled or product is rows or results & {tensor.name for tensor in chain[:-1]}:
            continue
        gemm, reshape = product.inputs[0], flat.inputs[0]
        weights = gemm.inputs[1]
        if len(weights.outputs) == 1 and (maker := layers.producer(weights)) and maker.op == "DequantizeLinear":
            weights = maker.inputs[0]
        plain = gemm.inputs[0] is rows and gemm.attrs.get("transB") and not gemm.attrs.get("transA")
        if not plain or not isinstance(weights, gs.Constant) or len(weights.outputs) > 1 or not pooled.shape:
            continue
        values, bins = weights.values, op.size[0] * op.size[1]
        if isinstance(pooled.shape[1], int) and values.shape[1] == pooled.shape[1] * bins:
            weights.values = values.reshape(len(values), -1, bins).transpose(0, 2, 1).reshape(values.shape)
            reshape.inputs[0] = gs.Variable(f"{pooled.name}/channels_last", pooled.dtype)
            graph.nodes.append(
                gs.Node("Transpose", reshape.inputs[0].name, {"perm": [0, 2, 3, 1]}, [pooled], reshape.inputs[:1])
            )
