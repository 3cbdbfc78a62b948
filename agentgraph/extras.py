"""How to get an optional part's packages."""

from importlib import metadata


def how_to_install(extra: str) -> str:
    """One line with the command that adds `extra`, for installs with and without a clone.

    It lists the extra's own packages, because the name agentgraph on PyPI is someone else's.
    """
    try:
        declared = metadata.requires("agentgraph") or []
    except metadata.PackageNotFoundError:
        declared = []
    marker = f'; extra == "{extra}"'
    packages = [f'"{line.removesuffix(marker)}"' for line in declared if line.endswith(marker)]
    in_a_clone = f'your clone of agentgraph, run: pip install ".[{extra}]"'
    if not packages:
        return f"In {in_a_clone}"
    return f"Run `pip install {' '.join(packages)}`. Or in {in_a_clone}"
