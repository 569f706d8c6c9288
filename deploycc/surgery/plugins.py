"""Turn each op into a plugin node that carries its launch plan.

Before:  deploycc::Proposals_3 {op: attributes}, with a local function
After:   deploycc::LaunchPlan {plan: JSON bytes, plugin_version, plugin_namespace}, with none

With no function behind it, a node whose plugin is not loaded fails to parse rather than falling back.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from deploycc.errors import InputError
from deploycc.ops import PluginOp
from deploycc.ops.nodes import op_of
from deploycc.plans.compile import compile_plans
from deploycc.plans.schema import PLUGIN_FIELD, PLUGIN_NAME, PLUGIN_NAMESPACE, PLUGIN_VERSION, Plan
from deploycc.precision.nodes import spec_of


def refuse_plugin_nodes(operators: Iterable[str]) -> None:
    """A plan names the Python functions that the interpreter runs, so it must be one that we have just made."""
    if PLUGIN_NAME in operators:
        raise InputError(
            "The model already has deploycc's plugin nodes, like the file beside an engine. "
            "Give the model that it was made from."
        )


def insert_plugins(graph: gs.Graph, architectures: Sequence[int]) -> None:
    """With no architectures the plans hold no kernel images, and only the interpreter can run them."""
    refuse_plugin_nodes(node.op for node in graph.nodes)
    found = [(node, op) for node in graph.nodes if isinstance(op := op_of(node), PluginOp)]
    plans = compile_plans([op.plan(*map(spec_of, node.inputs)) for node, op in found], architectures)
    for (node, _), plan in zip(found, plans, strict=True):
        # int8 is the one tensor type that TensorRT's parser hands to a plugin byte for byte.
        data = np.frombuffer(plan.model_dump_json().encode(), np.int8)
        node.op = PLUGIN_NAME
        node.attrs = {
            PLUGIN_FIELD: gs.Constant(f"{node.name}/plan", data),
            "plugin_version": PLUGIN_VERSION,
            "plugin_namespace": PLUGIN_NAMESPACE,
        }


def plan_of(node: gs.Node) -> Plan:
    return Plan.model_validate_json(node.attrs[PLUGIN_FIELD].values.tobytes())
