"""Find objects with the model that Triton serves from this folder: python client.py HOST:PORT IMAGE...

The server runs the engine. Resizing before it and pasting masks after it happen here, with deploycc's own code.
"""

import sys
from pathlib import Path

from tritonclient import grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from deploycc import DeployccError, Predictor
from deploycc.bundle.store import Bundle
from deploycc.data.inputs import Arrays
from deploycc.runtime.backends.base import HostBackend


class Triton(HostBackend):
    precision, device = "fp32", "Triton"  # Of the tensors that are sent, whatever the engine's.

    def __init__(self, address: str, model: Bundle) -> None:
        super().__init__(model.manifest.postprocess)
        self._client, self._model = grpc.InferenceServerClient(address), model

    def run(self, inputs: Arrays, *, stages: bool = False) -> Arrays:
        request = []
        for name in self._model.manifest.inputs:
            tensor = grpc.InferInput(name, inputs[name].shape, np_to_triton_dtype(inputs[name].dtype))
            request.append(tensor.set_data_from_numpy(inputs[name]))
        reply = self._client.infer(self._model.folder.name, request)
        return {output.name: reply.as_numpy(output.name) for output in reply.get_response().outputs}


def connect(address: str, folder: Path = Path(__file__).parent) -> Predictor:
    """`folder` is named as the model is, and holds its manifest.json."""
    model = Bundle.open(folder.resolve())
    return Predictor(model, "triton", Triton(address, model))


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    try:
        predictor = connect(sys.argv[1])
        for path, found in zip(sys.argv[2:], predictor.predict(sys.argv[2:]), strict=True):
            for label, score, box in zip(found.labels, found.scores, found.boxes, strict=True):
                print(f"{path}: {predictor.classes[label]} {score:.3f} at {box.round().tolist()}")
    except (DeployccError, InferenceServerException) as error:
        sys.exit(f"Error: {error}")
