"""Read a ResNet's shape from weights that have torchvision's names."""

from typing import Any

from deploycc.checkpoints.read import State, count_layers
from deploycc.models.trunk import Trunk


def trunk_of(state: State, **settings: Any) -> Trunk:
    """`settings` are the fields that weights do not show. A weight that is missing raises KeyError."""
    stages = [f"backbone.body.layer{stage}" for stage in range(1, 5)]
    bottleneck = f"{stages[0]}.0.conv3.weight" in state
    last = "conv3" if bottleneck else "conv2"
    widths = [len(state[f"{stage}.0.{last}.weight"]) // (4 if bottleneck else 1) for stage in stages]
    inner, per_group = state[f"{stages[0]}.0.conv2.weight"].shape[:2]
    if settings.get("levels") not in ("C4", "DC5"):
        output = state.get("backbone.fpn.layer_blocks.0.weight")  # Its name before torchvision 0.13.
        settings["channels"] = len(state["backbone.fpn.layer_blocks.0.0.weight"] if output is None else output)
    return Trunk(
        stem=len(state["backbone.body.conv1.weight"]),
        widths=widths,
        blocks=[count_layers(state, f"{stage}.{{}}.conv1.weight") for stage in stages],
        bottleneck=bottleneck,
        groups=inner // per_group,
        group_width=64 * per_group // widths[0],
        **settings,
    )
