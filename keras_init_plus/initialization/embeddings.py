"""Select the scale of embedding tables, including those that also compute the output."""

import math

from keras_init_plus.initialization.specs import InitializerSpec, Sinusoidal
from keras_init_plus.initializers import SmallNormal
from keras_init_plus.types.graph import Graph, Node

#: The limit on the initial logit that a tied output gives to the input token itself.
_MAX_INPUT_TOKEN_LOGIT = 2.0
#: For a table that is added to the output of a kernel, whose RMS is about 1.
_POSITION_STDDEV = 0.5
#: The kinds of node that lie on a residual stream.
_STREAM_KINDS = ("norm", "add", "reshape", "scale")


class EmbeddingPlanner:
    """Selects the spec of each table in `graph`. `is_transformer` selects larger scales."""

    def __init__(self, graph: Graph, *, is_transformer: bool) -> None:
        self._is_transformer = is_transformer
        lookups: dict[int, Node] = {}
        for node in graph.nodes:
            if node.kind == "embedding":
                lookups.setdefault(id(getattr(node.layer, "embeddings", None)), node)
        #: The kernel nodes that multiply by an embedding table.
        self.tied_outputs = {
            node for node in graph.nodes if node.weight is not None and id(node.weight) in lookups
        }
        self._position_ids = {key for key, node in lookups.items() if _is_added_to_features(node)}
        #: By the id of the table.
        self._max_stddevs = {
            id(node.weight): _compute_max_stddev(lookups[id(node.weight)])
            for node in self.tied_outputs
            if _reads_residual_stream(node)
        }

    def plan_table(self, table: object, width: int) -> InitializerSpec:
        """Return the spec for the variable `table`, whose rows have `width` elements."""
        stddev, reason = SmallNormal().stddev, "an embedding"
        if self._is_transformer and id(table) in self._position_ids:
            reason = "added to projected features, which must not dominate it"
            stddev = _POSITION_STDDEV
        elif self._is_transformer:
            reason = "vectors of unit norm, so that the residual branches do not dominate them"
            stddev = width**-0.5
        if stddev > self._max_stddevs.get(id(table), math.inf):
            reason = "tied to the output, which at a larger scale would predict the input token"
            stddev = self._max_stddevs[id(table)]
        return InitializerSpec("small_normal", reason, SmallNormal(stddev))

    def plan_position_table(self, table: object, width: int) -> InitializerSpec:
        """Return the spec for a `table` whose rows are added to a sequence in their order."""
        if not self._is_transformer:
            return self.plan_table(table, width)
        reason = "positions, in a form from which attention can read distances"
        return InitializerSpec("sinusoidal", reason, Sinusoidal(width**-0.5))


def _is_added_to_features(lookup: Node) -> bool:
    """Return whether it is combined with a projection of the input, as in a vision transformer."""
    weightless = ("reshape", "concat", "opaque", "scale")
    return any(
        source.kind == "kernel"
        and all(each.kind == "input" for each in source.find_predecessors(weightless))
        for child in lookup.children
        if child.kind in ("add", "opaque") and child.shape[-1:] == lookup.shape[-1:]
        for source in child.find_predecessors(weightless)
    )


def _reads_residual_stream(output: Node) -> bool:
    """Return whether the embeddings reach `output` along shortcuts, through no other kernel."""
    sources = output.find_predecessors(_STREAM_KINDS)
    return any(source.kind == "embedding" for source in sources)


def _compute_max_stddev(lookup: Node) -> float:
    """Return the stddev at which a tied output's logit for the input token reaches its limit.

    That logit is width · stddev · the RMS of the embedding in a residual stream of RMS about 1.
    """
    product, multiplier, node = _MAX_INPUT_TOKEN_LOGIT / lookup.layer.output_dim, 1.0, lookup
    while node.kind != "norm":
        # A constant tensor is traced as a child without consumers.
        consumers = [child for child in node.children if child.children]
        if len(consumers) != 1 or consumers[0].kind not in _STREAM_KINDS:
            return math.sqrt(product / multiplier)
        node = consumers[0]
        multiplier *= abs(node.multiplier)
    return product
