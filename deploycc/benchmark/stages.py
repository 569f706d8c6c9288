"""Which stage of the model a node belongs to, whatever name a runtime has since made of it."""

import re
from collections import Counter
from collections.abc import Iterable

import onnx

from deploycc.benchmark.report import Kind
from deploycc.ops import Stage
from deploycc.ops.nodes import DOMAIN, op_of
from deploycc.precision.layers import DENSE

Label = tuple[str, Kind]
GLUE: Label = ("reshaping and decoding between stages", "other")
# For the layers that end in a marked stage,
_BEFORE_STAGE: dict[str, Label] = {
    "input": ("normalisation", "other"),
    "features": ("backbone", "dense"),
    "rpn": ("RPN head", "dense"),
}
# and for those that follow an R-CNN's first and second pooling.
_BOX_HEAD, _LAST_HEAD = "box head", "mask or keypoint head"
_PADDING = ("DropPadding", "RestorePadding", "Stage")


class Stages:
    """Reads the portable model, whose nodes are in the order of the module's code."""

    def __init__(self, model: onnx.ModelProto) -> None:
        nodes = model.graph.node
        kinds = [node.op_type.rpartition("_")[0] if node.domain == DOMAIN else None for node in nodes]
        self._ops = Counter(filter(None, kinds))
        self._labels: dict[str, Label] = {}
        two_stage = "Proposals" in self._ops
        label, layers = GLUE, _LAST_HEAD if two_stage else "heads" if "Stage" in self._ops else "layers"
        backwards, left = [], self._ops.copy()
        for node, kind in zip(reversed(nodes), reversed(kinds), strict=True):
            if kind == "Stage" and isinstance(stage := op_of(node), Stage) and stage.name != "proposals":
                label = _BEFORE_STAGE.get(stage.name.partition("/")[0], (layers, "dense"))
            elif kind and kind not in _PADDING:
                label, layers = GLUE, _BOX_HEAD if two_stage and "Nms" in kind else layers
                backwards.append(self._title(kind, left[kind]))
                left[kind] -= 1
            elif not kind:  # What lies between a stage's last weights and the next op is not dense.
                label = (layers, "dense") if label == GLUE and node.op_type in DENSE else label
                self._labels |= dict.fromkeys(filter(None, (node.name, *node.output)), label)
                backwards.append(label[0])
        self._order = [title for title in dict.fromkeys(reversed(backwards)) if title != GLUE[0]]

    def _title(self, kind: str, place: int) -> str:
        return f"{kind} {place}" if self._ops[kind] > 1 else kind

    def label(self, *names: str) -> Label | None:
        """That of the first name that holds one of the model's. An op's label has its number, as in `BoxNms_17`."""
        for name in names:
            for kind in self._ops:
                if op := re.search(rf"(?<![A-Za-z0-9]){re.escape(kind)}_\d+", name):
                    return GLUE if kind in _PADDING else (op[0], "plugin")
            for word in (name, *re.split(r"[\s/+,()\[\]]", name)):
                while word and word not in self._labels:  # Optimisers add suffixes.
                    word = word.rpartition("_")[0]
                if word:
                    return self._labels[word]
        return None

    def titled(self, labels: Iterable[Label]) -> dict[Label, str]:
        """In the model's order. An op's number gives way to its place among those of its kind."""
        titles, seen = {}, Counter[str]()
        for name, kind in sorted(labels, key=lambda label: (len(label[0]), label[0])):
            seen[op := name.rpartition("_")[0]] += 1
            titles[name, kind] = self._title(op, seen[op]) if kind == "plugin" else name
        places = {title: at for at, title in enumerate(self._order)}
        return dict(sorted(titles.items(), key=lambda item: places.get(item[1], len(places))))
