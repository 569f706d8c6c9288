"""What a TensorRT's ONNX parser thinks of a model. This runs in a child process, as a build does."""

from collections.abc import Iterable

from deploycc.engine.libraries import Library, import_library
from deploycc.engine.plugin import register_plugin


def parser_verdicts(
    library: Library, model: bytes, operators: Iterable[str]
) -> tuple[list[str], list[tuple[str, str, str]]]:
    """The operators that it lacks, and for each error in parsing, the node's name, its operator and the cause."""
    trt = import_library(library)
    register_plugin(library)
    logger = trt.Logger(trt.Logger.INTERNAL_ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    errors = [] if parser.parse(model) else map(parser.get_error, range(parser.num_errors))
    causes = [(error.node_name(), error.node_operator(), _cause(error.desc())) for error in errors]
    return [kind for kind in operators if not parser.supports_operator(kind)], causes


def _cause(description: str) -> str:
    lines = [line for line in description.splitlines() if not line.startswith("Invalid Node")]
    return next(iter(lines), description).split(" In ")[0]
