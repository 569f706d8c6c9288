"""Run the FP32 model with measurements added to its graph, so that only small results leave ONNX Runtime."""

from collections.abc import Iterator, Sequence
from typing import Any

import onnx
import onnx_graphsurgeon as gs
from numpy.typing import NDArray

from deploycc import progress
from deploycc.bundle.manifest import AnyManifest, TensorManifest
from deploycc.data.images import read_frame
from deploycc.data.inputs import Arrays, model_inputs
from deploycc.ops import DropPadding, RestorePadding, Stage
from deploycc.ops.body import Body, Value
from deploycc.ops.nodes import op_of
from deploycc.runtime.backends.onnxruntime import Session
from deploycc.surgery.graph import to_graph, to_model
from deploycc.surgery.markers import bypass_markers
from deploycc.tensors.samples import Sample, read_sample


def read_inputs(sample: Sample, manifest: AnyManifest) -> Arrays:
    """A detector's samples are image files."""
    if isinstance(manifest, TensorManifest):
        return read_sample(sample, manifest)
    return model_inputs([read_frame(sample, manifest)])


class Probe:
    def __init__(self, model: onnx.ModelProto, manifest: AnyManifest) -> None:
        self._manifest = manifest
        self.graph = to_graph(model)
        bypass_markers(self.graph, Stage)
        self.g = Body("probe")
        self._measures: list[tuple[Any, str | None, Sequence[Value]]] = []
        # With no real row, a head still runs on one of padding. Its image index tells that apart.
        self._row_index: dict[str, str] = {}
        for node in self.graph.nodes:
            op, inherited = op_of(node), self._index_for(node.inputs)
            index = node.outputs[-1].name if isinstance(op, DropPadding) else inherited
            if index and not isinstance(op, RestorePadding):
                self._row_index.update({tensor.name: index for tensor in node.outputs})

    def _index_for(self, tensors: Sequence[gs.Tensor]) -> str | None:
        return next((self._row_index[t.name] for t in tensors if t.name in self._row_index), None)

    def value(self, tensor: gs.Tensor) -> Value:
        return Value(self.g, tensor.name)

    def measure(self, key: Any, about: gs.Tensor, *values: Value) -> None:
        """Report `values` under `key`, for each image on which the tensor `about` has real rows."""
        self._measures.append((key, self._index_for([about]), values))

    def run(self, samples: Sequence[Sample], title: str) -> Iterator[tuple[Any, list[NDArray[Any]]]]:
        """Images are read one at a time, so memory does not grow with their number."""
        if not self._measures:
            return
        model = to_model(self.graph)
        model.graph.node.extend(self.g.nodes)
        wanted = {name for _, index, values in self._measures for name in (index, *(v.name for v in values)) if name}
        model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, sorted(wanted)))
        session = Session(model, simulated=True)
        del model
        for sample in progress.track(samples, title, len(samples)):
            results = session.run(read_inputs(sample, self._manifest))
            for key, index, values in self._measures:
                if index is None or results[index][0] >= 0:
                    yield key, [results[value.name] for value in values]
