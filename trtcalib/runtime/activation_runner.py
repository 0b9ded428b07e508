"""Running a model on the CPU with intermediate tensors as its outputs."""

from collections import Counter
from collections.abc import Sequence
from functools import cache

import numpy as np
import onnx_ir as ir

from trtcalib.graph.analysis import GraphAnalysis
from trtcalib.graph.building import select_outputs
from trtcalib.graph.model_files import count_weight_bytes
from trtcalib.graph.nodes import get_attribute, get_input_name, get_output_name
from trtcalib.runtime.execution import CPU_EXECUTION
from trtcalib.runtime.ort_runner import OrtRunner, optimize_model
from trtcalib.runtime.rewrites.rewrite_pass import RewriteForCpuPass
from trtcalib.tensors import FeedDict

_BLOCKED_LAYOUT_DOMAIN = "com.microsoft.nchwc"
_NODE_LOAD_COST, _WEIGHT_LOAD_COST = 6_000_000, 25
"""The bytes of activations that are reordered in the time to load a node, and a byte of weights."""


class ActivationRunner:
    """A CPU session that returns the given tensors of a graph.

    ONNX Runtime convolves in a blocked layout, [batch, channel // block, ..., channel % block].
    Reordering every activation back takes up to a third of a run.

    Args:
        graph: The model.
        label: The model's name in messages.
        tensors: The tensors to return.
        blockable: The subset of `tensors` that may be returned in the blocked layout, under the
            unchanged shape. To find them, a convolutional network is loaded twice.
        total_bytes: The size of `tensors` in all runs, which has to justify that second load.
        thread_count: See `OrtRunner`.
        rewrite: Replaces operators with faster forms.
    """

    def __init__(
        self,
        graph: GraphAnalysis,
        label: str,
        tensors: Sequence[str],
        blockable: frozenset[str] = frozenset(),
        total_bytes: int = 0,
        thread_count: int = 1,
        rewrite: RewriteForCpuPass | None = None,
    ) -> None:
        self._inputs = [name for name in tensors if name in graph.inputs]
        outputs = [name for name in tensors if name not in graph.inputs] or graph.outputs
        model = select_outputs(graph.model.clone(), outputs)
        op_counts = Counter(node.op_type for node in model.graph)
        if rewrite is not None:
            rewrite(model)
        blocked_sources: dict[str, str] = {}
        is_optimized = (
            bool(blockable)
            and op_counts["Conv"] > op_counts["MatMul"]
            and total_bytes > _estimate_load_cost(model)
        )
        if is_optimized:
            model = optimize_model(model, label)
            blocked_sources = _find_blocked_sources(model, blockable)
        self._sources = {name: blocked_sources.get(name, name) for name in outputs}
        if blocked_sources:
            model = select_outputs(model, list(dict.fromkeys(self._sources.values())))
        self.block_sizes = {name: _measure_block_size() for name in blocked_sources}
        """The channel count of a block, for each tensor that is returned in the blocked layout."""
        self._runner = OrtRunner(
            model,
            label,
            execution=CPU_EXECUTION,
            optimize=not is_optimized,
            thread_count=thread_count,
            constants=rewrite.constants if rewrite else None,
        )

    def run(self, feed: FeedDict) -> FeedDict:
        """Return the tensors for one batch."""
        outputs = self._runner.run(feed)
        values = {name: outputs[source] for name, source in self._sources.items()}
        return values | {name: feed[name] for name in self._inputs}


def _estimate_load_cost(model: ir.Model) -> int:
    return _NODE_LOAD_COST * len(model.graph) + _WEIGHT_LOAD_COST * count_weight_bytes(model)


def _find_blocked_sources(model: ir.Model, tensors: frozenset[str]) -> dict[str, str]:
    """Return the input of each ReorderOutput that outputs one of `tensors` and crops nothing."""
    return {
        get_output_name(node): get_input_name(node)
        for node in model.graph
        if (node.domain, node.op_type) == (_BLOCKED_LAYOUT_DOMAIN, "ReorderOutput")
        and get_output_name(node) in tensors
        and not get_attribute(node, "channels_last")
        and get_attribute(node, "channels") % _measure_block_size() == 0
    }


@cache
def _measure_block_size() -> int:
    """Return the block size on this CPU: the channel count that ReorderInput pads 4 channels to."""
    model = ir.from_onnx_text(
        f"""<ir_version: 8, opset_import: ["": 17, "{_BLOCKED_LAYOUT_DOMAIN}": 1]>
        reorder (float[1,4,1,1] x) => (float[1,?,1,1] y) {{
            y = {_BLOCKED_LAYOUT_DOMAIN}.ReorderInput(x)
        }}"""
    )
    runner = OrtRunner(model, "ReorderInput", execution=CPU_EXECUTION, optimize=False)
    return runner.run({"x": np.zeros((1, 4, 1, 1), np.float32)})["y"].size
