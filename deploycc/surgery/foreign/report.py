"""What surgery did to a model, and what it left."""

from deploycc.bundle.signature import Padding
from deploycc.record import Record


class Finding(Record):
    node: str
    detail: str  # The plugin that took its place, or why none did.


class Report(Record):
    replaced: tuple[Finding, ...] = ()
    left: tuple[Finding, ...] = ()
    padded: dict[str, Padding] = {}  # noqa: RUF012 (pydantic copies defaults)

    def __str__(self) -> str:
        return "\n".join(
            [
                *(f"Replaced {found.node} by the plugin {found.detail}." for found in self.replaced),
                *(f"Left {found.node} as it is: {found.detail}." for found in self.left),
                *(
                    f"An engine pads the output {name!r} with zeros along axis {padding.axis}. "
                    f"Its new output {padding.count!r} is the true length."
                    for name, padding in self.padded.items()
                ),
            ]
        )
