"""The Python adapter of the generic IPluginV3. It knows no op: everything it answers comes from its plan."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from deploycc.engine.libraries import Library, import_library
from deploycc.plans.launcher import Launcher
from deploycc.plans.reader import read_plans
from deploycc.plans.schema import PLUGIN_FIELD, PLUGIN_NAME, PLUGIN_NAMESPACE, PLUGIN_VERSION, Plan, fold

_OPERATIONS = {
    "add": "SUM",
    "mul": "PROD",
    "floor_div": "FLOOR_DIV",
    "ceil_div": "CEIL_DIV",
    "min": "MIN",
    "max": "MAX",
}
_TYPES = {"float32": "FLOAT", "float16": "HALF", "int32": "INT32", "int64": "INT64", "int8": "INT8"}


@cache
def register_plugin(library: Library) -> Any:
    """Register the plugin with this TensorRT, once. Returns the creator, which must stay alive."""
    trt = import_library(library)

    def fields(data: bytes) -> Any:
        # A field points into its buffer, so `data` must outlive it.
        field = trt.PluginField(PLUGIN_FIELD, np.frombuffer(data, np.int8), trt.PluginFieldType.INT8)
        return trt.PluginFieldCollection([field])

    def layouts(descriptors: Sequence[Any]) -> tuple[str, ...]:
        return tuple(descriptor.format.name.lower() for descriptor in descriptors)

    class LaunchPlan(trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime):  # type: ignore[name-defined]
        def __init__(self, plan: Plan, data: bytes) -> None:
            for base in LaunchPlan.__bases__:
                base.__init__(self)
            self.plugin_name, self.plugin_version = PLUGIN_NAME, PLUGIN_VERSION
            self.plugin_namespace = PLUGIN_NAMESPACE
            self.num_outputs = len(plan.outputs)
            self.metadata_string = plan.op
            self._plan, self._data, self._fields = plan, data, fields(data)
            self._launcher: Launcher | None = None

        def get_capability_interface(self, _kind: Any) -> Any:
            return self

        def clone(self) -> Any:
            return LaunchPlan(self._plan, self._data)

        def attach_to_context(self, _context: Any) -> Any:
            return self.clone()

        def get_fields_to_serialize(self) -> Any:
            return self._fields

        def get_output_data_types(self, _input_types: Any) -> list[Any]:
            return [getattr(trt.DataType, _TYPES[slot.dtype]) for slot in self._plan.outputs]

        def get_output_shapes(self, inputs: Any, _shape_inputs: Any, builder: Any) -> list[Any]:
            sizes = self._plan.bind(inputs)

            def dimension(expr: Any) -> Any:
                return fold(
                    expr,
                    lambda leaf: sizes[leaf] if isinstance(leaf, str) else builder.constant(leaf),
                    lambda name, a, b: builder.operation(getattr(trt.DimensionOperation, _OPERATIONS[name]), a, b),
                )

            return [trt.DimsExprs([*map(dimension, slot.shape)]) for slot in self._plan.outputs]

        def supports_format_combination(self, position: int, in_out: Any, _inputs: int) -> bool:
            so_far = [item.desc for item in in_out[: position + 1]]  # Later ones are not filled in.
            slot = (*self._plan.inputs, *self._plan.outputs)[position]
            return so_far[-1].type.name == _TYPES[slot.dtype] and any(
                variant.layouts[: position + 1] == layouts(so_far) for variant in self._plan.variants
            )

        def configure_plugin(self, _inputs: Any, _outputs: Any) -> None:
            """Nothing to keep: a loaded engine never calls this, so `enqueue` reads its own descriptors."""

        def on_shape_change(self, _inputs: Any, _outputs: Any) -> None:
            """As for `configure_plugin`."""

        def set_tactic(self, _tactic: int) -> None:
            """There is only the default tactic."""

        def get_workspace_size(self, inputs: Any, _outputs: Any) -> int:
            return self._plan.workspace(self._plan.bind([item.max for item in inputs]))[1]

        def enqueue(
            self, input_desc: Any, output_desc: Any, inputs: Any, outputs: Any, workspace: int, stream: int
        ) -> None:
            # Kernels load on first use: a build without a GPU never gets here, and a CUDA graph is only
            # ever captured after a plain run.
            self._launcher = self._launcher or Launcher(self._plan)
            sizes = self._plan.bind([item.dims for item in input_desc])
            variant = self._plan.variant(layouts([*input_desc, *output_desc]))
            self._launcher.launch([*inputs, *outputs], sizes, stream, workspace, variant)

    class Creator(trt.IPluginCreatorV3One):  # type: ignore[name-defined]
        def __init__(self) -> None:
            trt.IPluginCreatorV3One.__init__(self)
            self.name, self.plugin_version, self.plugin_namespace = (
                PLUGIN_NAME,
                PLUGIN_VERSION,
                PLUGIN_NAMESPACE,
            )
            self.field_names = self._fields = fields(b"")

        def create_plugin(self, _name: str, given: Any, _phase: Any) -> Any:
            (data,) = (field.data.tobytes() for field in given if field.name == PLUGIN_FIELD)
            return LaunchPlan(read_plans(Plan, data), data)

    creator = Creator()
    trt.get_plugin_registry().register_creator(creator, PLUGIN_NAMESPACE)
    return creator
