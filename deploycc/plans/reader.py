"""Read launch plans from JSON, checking every index that a launcher follows."""

from typing import TypeVar

from pydantic import ValidationError

from deploycc.errors import InputError, invalid_fields
from deploycc.plans.schema import Plan, Pointer
from deploycc.record import Record

R = TypeVar("R", bound=Record)


def read_plans(kind: type[R], data: bytes) -> R:
    """`kind` is `Plan`, or a record whose fields are plans."""
    try:
        record = kind.model_validate_json(data)
        for plan in (record, *dict(record).values()):
            if isinstance(plan, Plan):
                _check(plan)
    except ValueError as error:
        cause = invalid_fields(error) if isinstance(error, ValidationError) else error
        raise InputError(
            f"A launch plan is damaged or is from a later deploycc ({cause}). Run `deploycc build-engine` again."
        ) from None
    return record


def _check(plan: Plan) -> None:
    tensors = len(plan.inputs) + len(plan.outputs)
    if not plan.variants or any(len(variant.layouts) != tensors for variant in plan.variants):
        raise ValueError(f"{plan.op} needs a layout for each of {tensors} tensors")
    for launch in (launch for variant in plan.variants for launch in variant.launches):
        if launch.kernel not in range(len(plan.kernels)):
            raise ValueError(f"{plan.op} has no kernel {launch.kernel}")
        for argument in launch.arguments:
            if isinstance(argument, Pointer) and argument.slot not in range(tensors + len(plan.scratch)):
                raise ValueError(f"{plan.op} has no tensor {argument.slot}")
