"""Journal in; pictures, pages, text or spans out. Nothing here runs a node or reads a store."""

from agentgraph.view.picture import (
    Picture,
    PictureError,
    check_suffix,
    draw_coverage,
    draw_graph,
    draw_run,
    draw_traffic,
)
from agentgraph.view.table import step_table

__all__ = [
    "Picture",
    "PictureError",
    "check_suffix",
    "draw_coverage",
    "draw_graph",
    "draw_run",
    "draw_traffic",
    "step_table",
]
