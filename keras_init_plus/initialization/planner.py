"""Select an initializer for each weight of a model, by combining the rules for its parts."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping

import keras
import numpy as np
from keras import layers

from keras_init_plus.graph.activations import identify_activation
from keras_init_plus.initialization import optimizer_scaling, plain_chains, residual, specs
from keras_init_plus.initialization.attention import plan_attention
from keras_init_plus.initialization.custom_weights import adapt_spec_to_role
from keras_init_plus.initialization.embeddings import EmbeddingPlanner
from keras_init_plus.initialization.graph_queries import (
    NORM_SCALE_NAMES,
    SCALE_PRESERVING_KINDS,
    find_next_activation,
)
from keras_init_plus.initialization.looks_linear import plan_looks_linear
from keras_init_plus.initialization.optimizer_scaling import OptimizerScaling
from keras_init_plus.initialization.specs import InitializerSpec, make_constant_spec
from keras_init_plus.initializers import ICNR, Chrono, Fixup, LeCun, Orthogonal, SmallNormal, Xavier
from keras_init_plus.introspection.kernels import (
    AFFINE_CLASSES,
    NORMALIZATION_CLASSES,
    count_gates,
    get_cells,
)
from keras_init_plus.introspection.paths import NamedWeight
from keras_init_plus.numerics.activations import LINEAR
from keras_init_plus.types.graph import Graph, Node, WeightRole

SCHEMES = ("auto", "xavier", "he", "lecun", "orthogonal", "looks_linear", "fixup", "gpt2", "lsuv")

#: The input RMS that a closed-form rule accepts without rescaling, from the model's input and from
#: another layer. The first range is wider, since sparse data has a small RMS and trains well.
_DATA_RMS_RANGE, _HIDDEN_RMS_RANGE = (3e-3, 5.0), (0.05, 5.0)
#: From this sequence length on, a forget bias of 1 gives too short a memory.
MIN_CHRONO_SEQUENCE_LENGTH = 50
_NORM_INITIAL_VALUES = {
    "gamma": 1,
    "scale": 1,
    "beta": 0,
    "moving_mean": 0,
    "moving_variance": 1,
    "moving_stddev": 1,
    "renorm_mean": 0,
    "renorm_stddev": 1,
}


class Planner:
    """Applies a scheme to a graph.

    Args:
        graph: The traced graph.
        scheme: One of `SCHEMES`.
        is_mutable: Returns whether a layer's weights may be changed.
        scaling: Describes an Adam-like optimizer; None for any other.
        roles: The roles of the weights of custom layers, by the id of the variable.
        library_layer_ids: The ids of the layers that a KerasHub model constructed.
    """

    def __init__(
        self,
        graph: Graph,
        scheme: str,
        is_mutable: Callable[[keras.Layer], bool],
        scaling: OptimizerScaling | None,
        roles: Mapping[int, WeightRole],
        library_layer_ids: Collection[int],
    ) -> None:
        self._scheme, self._is_mutable, self._roles = scheme, is_mutable, roles
        is_auto = scheme == "auto"
        branches = graph.branches if scheme in ("auto", "fixup", "gpt2") else []
        is_deep = len(branches) >= residual.MIN_DEEP_BRANCH_COUNT
        lookups = [node for node in graph.nodes if node.kind == "embedding"]
        # Users' shallow transformers keep the rules of benchmarks/initialized_designs.py.
        is_transformer = (
            is_auto
            and (is_deep or any(id(node.layer) in library_layer_ids for node in lookups))
            and residual.is_transformer(branches)
        )
        self._embeddings = EmbeddingPlanner(graph, is_transformer=is_transformer)
        outputs = graph.find_output_kernels(lambda node: node.kind in ("kernel", "recurrent"))
        self._heads = {node for node in outputs if node.kind == "kernel"}
        branch_nodes = {node for branch in branches for node in branch.nodes}
        kernels = [node for node in graph.nodes if node.kind == "kernel" and is_mutable(node.layer)]
        kernels = [node for node in kernels if node not in self._embeddings.tied_outputs]
        chain_kernels = [node for node in kernels if node not in branch_nodes]
        scaling = scaling if is_auto else None
        can_rescale_heads = scaling is not None and all(
            scaling.output_stddevs.get(head) and is_mutable(head.layer) and head.weight is None
            for head in self._heads
        )
        hidden_gain = optimizer_scaling.HIDDEN_GAIN if can_rescale_heads and not is_deep else 1.0
        self._layerwise = plain_chains.LayerwisePlanner(chain_kernels, hidden_gain)

        plan = residual.plan_branches(branches, scheme)
        if is_transformer and lookups:
            plan |= plan_attention(branches, plan)
        if any(spec.scheme == "fixup" and is_mutable(node.layer) for node, spec in plan.items()):
            plan |= _plan_fixup_heads(self._heads - branch_nodes)
        if scheme in ("auto", "looks_linear"):
            plan |= plan_looks_linear(chain_kernels, at_any_depth=not is_auto)
        for node in kernels:
            spec = plan.get(node) or self._plan_kernel(node)
            if is_auto:
                spec = _plan_subpixel_kernel(node, spec) or spec
                if not (node in plan and node in branch_nodes):  # those must stay small
                    spec = self._add_input_range(node, spec)
            plan[node] = _mark_model_input(node, spec)
        for node in graph.nodes:
            if node.kind == "recurrent":
                plan[node] = _mark_model_input(node, self._plan_recurrent_kernel(node))
        if scaling:
            plan |= optimizer_scaling.plan_optimizer_scaling(plan, scaling, is_mutable)

        #: By the id of a custom layer's variable, or else of the layer or of each of its cells.
        #: A shared layer uses its first call.
        self._specs_by_owner: dict[int, tuple[Node, InitializerSpec]] = {}
        for node in sorted(plan, key=lambda node: node.index):
            owners = get_cells(node.layer) if node.kind == "recurrent" else [node.layer]
            for owner in owners if node.weight is None else [node.weight]:
                self._specs_by_owner.setdefault(id(owner), (node, plan[node]))

    def plan_weight(self, weight: NamedWeight) -> InitializerSpec | None:
        """Return the spec for a weight that may be changed, or None if its role is unknown."""
        layer, name = weight.layer, weight.variable.name
        node, spec = self._specs_by_owner.get(id(layer), (None, None))
        if getattr(layer, "lora_enabled", False):
            return _plan_lora_weight(name)
        if (role := self._roles.get(id(weight.variable))) and not _is_lookup_table(weight):
            return self._plan_custom_weight(weight, role)
        if isinstance(layer, NORMALIZATION_CLASSES) and name in _NORM_INITIAL_VALUES:
            if spec and name in NORM_SCALE_NAMES:
                return spec
            return make_constant_spec(_NORM_INITIAL_VALUES[name], "a normalization's default")
        if _is_lookup_table(weight):
            return self._embeddings.plan_table(weight.variable, layer.output_dim)
        if count_gates(layer):
            return self._plan_cell_weight(layer, name, node, spec)
        if not isinstance(layer, AFFINE_CLASSES):
            return None
        spec = spec or self._plan_kernel(_make_isolated_node(layer))
        if name == "depthwise_kernel":
            reason = "the pointwise kernel applies the gain"
            return spec.depthwise or InitializerSpec("lecun", reason, LeCun())
        if name == "bias":
            if spec.bias_stddev:
                return InitializerSpec("critical_bias", spec.reason, SmallNormal(spec.bias_stddev))
            return make_constant_spec(0, "a bias")
        return spec if name in ("kernel", "pointwise_kernel") else None

    def _plan_kernel(self, node: Node) -> InitializerSpec:
        activation, reason = find_next_activation(node), f"scheme={self._scheme!r}"
        is_relu_like = activation is not None and activation.mirror_slope is not None
        forced = {
            "xavier": Xavier(),
            "he": plain_chains.make_he_initializer(activation),
            "lecun": LeCun(),
            "orthogonal": Orthogonal(
                plain_chains.compute_he_gain(activation) if is_relu_like else 1.0
            ),
            "gpt2": SmallNormal(),
        }
        if self._scheme in forced:
            return InitializerSpec(self._scheme, reason, forced[self._scheme])
        if self._scheme == "lsuv":
            return specs.make_calibrated_spec(reason)
        return self._layerwise.plan_kernel(node, is_head=node in self._heads)

    def _add_input_range(self, node: Node, spec: InitializerSpec) -> InitializerSpec:
        """Return `spec` with an `input_rms_range`, if no rule controls the scale of the input."""
        if (
            spec.target
            or spec.scheme in ("fixup", "siren")
            or node.in_attention
            or optimizer_scaling.find_next_norms(node)
        ):
            return spec
        sources = list(node.find_predecessors(SCALE_PRESERVING_KINDS))
        for activation in [source for source in sources if source.activation]:
            sources += activation.find_predecessors(SCALE_PRESERVING_KINDS)
        if any(source.kind == "input" for source in sources):
            return dataclasses.replace(spec, input_rms_range=_DATA_RMS_RANGE)
        if any(map(self._has_unknown_scale, sources)):
            return dataclasses.replace(spec, input_rms_range=_HIDDEN_RMS_RANGE)
        return spec

    def _has_unknown_scale(self, node: Node) -> bool:
        if node.kind == "activation":
            return node.activation is None
        if node.kind in ("kernel", "norm", "add"):
            return not all(self._is_mutable(n.layer) for n in [node, *node.parents] if n.layer)
        return node.kind in ("opaque", "scale")

    def _plan_recurrent_kernel(self, node: Node) -> InitializerSpec:
        if self._scheme != "auto":
            spec = self._plan_kernel(_make_isolated_node(node.layer))
            return dataclasses.replace(spec, target=None)
        sources = node.find_predecessors((*SCALE_PRESERVING_KINDS, "opaque", "add"))
        if any(source.kind == "recurrent" for source in sources):
            # The gates attenuate the signal in each stacked layer, by a factor with no closed form.
            reason = "the input kernel of a stacked recurrent layer"
            return InitializerSpec("lecun", reason, LeCun(), input_rms_range=(1.0, 1.0))
        spec = InitializerSpec("xavier", "the input kernel of a recurrent layer", Xavier())
        return self._add_input_range(node, spec)

    def _plan_cell_weight(
        self, cell: keras.Layer, name: str, node: Node | None, kernel_spec: InitializerSpec | None
    ) -> InitializerSpec | None:
        if name == "kernel":
            reason = "the input kernel of a recurrent cell"
            return kernel_spec or InitializerSpec("xavier", reason, Xavier())
        if name == "recurrent_kernel":
            reason = "each gate preserves the norm of the state"
            return InitializerSpec("orthogonal", reason, Orthogonal())
        if name != "bias":
            return None
        input_shape = node.parents[0].shape if node and node.parents else ()
        length = (input_shape[0] or 0) if len(input_shape) > 1 else 0
        gate_count = count_gates(cell)
        if self._scheme == "auto" and gate_count > 1 and length >= MIN_CHRONO_SEQUENCE_LENGTH:
            initializer = Chrono(length).bind_gate_count(gate_count)
            return InitializerSpec("chrono", f"time constants of up to {length} steps", initializer)
        if getattr(cell, "unit_forget_bias", False):
            bias = np.repeat([0, 1, 0, 0], cell.bias.shape[0] // 4)
            return make_constant_spec(bias, "1 in the forget gate, 0 in the others", "forget_bias")
        return make_constant_spec(0, "a bias")

    def _plan_custom_weight(self, weight: NamedWeight, role: WeightRole) -> InitializerSpec:
        if role.kind == "table":
            return self._embeddings.plan_position_table(weight.variable, weight.variable.shape[-1])
        _, spec = self._specs_by_owner.get(id(weight.variable), (None, None))
        if spec is None and role.kind == "kernel":
            spec = self._plan_kernel(Node(0, "kernel", [], weight.layer))
        return adapt_spec_to_role(spec, role)


def _is_lookup_table(weight: NamedWeight) -> bool:
    return isinstance(weight.layer, layers.Embedding) and weight.variable.name == "embeddings"


def _plan_fixup_heads(heads: set[Node]) -> dict[Node, InitializerSpec]:
    """Return zero kernels for `Dense` heads. A model trained on a zero image would not learn."""
    spec = InitializerSpec("fixup", "the output layer of a Fixup network", Fixup(1, last=True))
    return {
        head: spec
        for head in heads
        if isinstance(head.layer, layers.Dense)
        and (activation := find_next_activation(head)) is not None
        and not activation.can_die
    }


def _plan_lora_weight(name: str) -> InitializerSpec:
    if name.endswith("_b"):
        return make_constant_spec(0, "LoRA's B matrix, so that the update is initially zero")
    if name.endswith("_a"):
        return InitializerSpec("lecun", "LoRA's A matrix", LeCun())
    return specs.make_untouched_spec(specs.PreservationReason.LORA_BASE)


def _plan_subpixel_kernel(node: Node, spec: InitializerSpec) -> InitializerSpec | None:
    """Return the ICNR version of `spec` if `node` is a sub-pixel convolution."""
    if not isinstance(node.layer, layers.Conv2D) or node.layer.groups != 1:
        return None
    successors = node.find_successors(["activation"])
    if (shuffle := next((each for each in successors if each.kind == "shuffle"), None)) is None:
        return None
    scale = math.isqrt(node.layer.filters // (shuffle.shape[-1] or 1))
    base = spec.initializer if spec.scheme in ("he", "lecun", "xavier") else LeCun()
    reason = f"a sub-pixel convolution that upsamples by {scale}"
    return InitializerSpec("icnr", reason, ICNR(scale, base).bind_layer(node.layer))


def _mark_model_input(node: Node, spec: InitializerSpec) -> InitializerSpec:
    """Set `reads_model_input`: no kernel or normalization lies between `node` and an input."""
    weightless = ("reshape", "concat", "scale", "activation", "opaque", "add", "shuffle")
    reads_input = any(source.kind == "input" for source in node.find_predecessors(weightless))
    return dataclasses.replace(spec, reads_model_input=reads_input)


def _make_isolated_node(layer: keras.Layer) -> Node:
    """Return a kernel node with only its activation attached, for a layer that was not traced."""
    node = Node(0, "kernel", [], layer)
    activation = (
        identify_activation(layer.activation) if isinstance(layer, AFFINE_CLASSES) else None
    )
    if activation not in (LINEAR, None):
        node.children.append(Node(1, "activation", [node], activation=activation))
    return node
