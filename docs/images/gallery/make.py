"""Draws every bundled example. From the top of a clone: python -m docs.images.gallery.make"""

from pathlib import Path

from agentgraph.targets.target import bundled_names, load_code

FOLDER = Path(__file__).parent


def draw_all(folder: Path = FOLDER, suffix: str = ".svg") -> None:
    for name in bundled_names():
        load_code(name, folder).subject.draw(folder / f"{name}{suffix}")


if __name__ == "__main__":
    draw_all()
