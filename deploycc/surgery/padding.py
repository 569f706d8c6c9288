"""Outputs whose length depended on the data, and that are now padded with zeros beside a count."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from deploycc.bundle.signature import Padding


def trim(outputs: Mapping[str, NDArray[Any]], padded: Mapping[str, Padding]) -> dict[str, NDArray[Any]]:
    """The outputs as the source model gives them: without the padding, and without the counts."""
    counts = {padding.count for padding in padded.values()}
    results = {name: array for name, array in outputs.items() if name not in counts}
    for name, padding in padded.items():
        results[name] = results[name].take(range(outputs[padding.count].item()), padding.axis)
    return results
