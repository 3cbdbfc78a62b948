"""Finding a model's files: in a folder, in the hub's cache, or on the hub."""

import json
from pathlib import Path

from agentgraph.errors import ModelError

_SETTINGS = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
_WEIGHTS = "model.safetensors"
_WEIGHTS_INDEX = "model.safetensors.index.json"


def model_folder(id_or_folder: str) -> Path:
    """The folder that holds the model. The hub is asked only if the cache lacks a file."""
    folder = Path(id_or_folder).expanduser()
    if not folder.is_dir():
        folder = _cached(id_or_folder) or _download(id_or_folder)
    if missing := _missing_files(folder):
        raise ModelError(
            f"{id_or_folder} has no {', '.join(missing)}. Choose a transformers chat model "
            "with safetensors weights."
        )
    return folder


def _weight_files(folder: Path) -> list[str]:
    index = folder / _WEIGHTS_INDEX
    if not index.is_file():
        return [_WEIGHTS]
    return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))


def _missing_files(folder: Path) -> list[str]:
    needed = ["config.json", "tokenizer.json", *_weight_files(folder)]
    return [name for name in needed if not (folder / name).is_file()]


def _cached(model_id: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(model_id)
    except ValueError:
        raise ModelError(
            f"{model_id!r} is neither a folder nor a hub id of the form 'owner/name'."
        ) from None
    config = try_to_load_from_cache(model_id, "config.json")
    if isinstance(config, str) and not _missing_files(Path(config).parent):
        return Path(config).parent
    return None


def _download(model_id: str) -> Path:
    # File by file on this thread: `snapshot_download` has a pool that outlives Ctrl-C.
    from huggingface_hub import hf_hub_download, list_repo_files

    try:
        offered = set(list_repo_files(model_id))
        if "config.json" not in offered or offered.isdisjoint({_WEIGHTS, _WEIGHTS_INDEX}):
            raise FileNotFoundError("it has no config.json with safetensors weights")
        # The weights come last, so a cache that has them has everything.
        for name in (*_SETTINGS, _WEIGHTS_INDEX):
            if name in offered:
                folder = Path(hf_hub_download(model_id, name)).parent
        for name in _weight_files(folder):
            hf_hub_download(model_id, name)
    except Exception as error:  # The hub's errors and its HTTP client's share no base.
        raise ModelError(
            f"{model_id} is not a folder and could not be downloaded ({first_line(error)}). "
            "Check the name and the connection; a gated model also needs HF_TOKEN."
        ) from error
    return folder


def first_line(error: BaseException | str) -> str:
    """The start of another library's message, for an error of one line."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
