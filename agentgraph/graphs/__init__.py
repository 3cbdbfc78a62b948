"""The examples. A wheel has them here, and a clone in `graphs/` at its top.

In a clone, the stubs beside this file lead type checkers there.
"""

from pathlib import Path

if not Path(__file__).with_name("refund.py").exists():
    __path__ = [str(Path(__file__).parents[2] / "graphs")]
