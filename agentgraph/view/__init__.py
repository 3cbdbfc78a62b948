"""Journal in; pictures, pages, text, spans or metrics out. Nothing here runs a node or changes a store."""

from agentgraph.view.diff import diff_text
from agentgraph.view.metrics import Metrics
from agentgraph.view.picture import (
    Picture,
    PictureError,
    check_suffix,
    draw_coverage,
    draw_diff,
    draw_graph,
    draw_run,
    draw_traffic,
)
from agentgraph.view.text import step_table
from agentgraph.view.tracing import Tracer, trace_run

__all__ = [
    "Metrics",
    "Picture",
    "PictureError",
    "Tracer",
    "check_suffix",
    "diff_text",
    "draw_coverage",
    "draw_diff",
    "draw_graph",
    "draw_run",
    "draw_traffic",
    "step_table",
    "trace_run",
]
