"""Finding a model's files: in a folder, in the hub's cache, or on the hub."""

import json
from contextlib import suppress
from pathlib import Path

from agentgraph.errors import ModelError

_REQUIRED = ("config.json", "tokenizer.json")
_OPTIONAL = (
    "generation_config.json",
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
    _refuse_if_missing(id_or_folder, _missing_files(folder))
    return folder


def _refuse_if_missing(model: str, missing: list[str]) -> None:
    if missing:
        raise ModelError(
            f"{model} has no {', '.join(missing)}. Choose a transformers chat model "
            "with safetensors weights."
        )


def _weight_files(folder: Path) -> list[str]:
    index = folder / _WEIGHTS_INDEX
    if not index.is_file():
        return [_WEIGHTS]
    return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))


def _missing_files(folder: Path) -> list[str]:
    needed = [*_REQUIRED, *_weight_files(folder)]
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
        needed = [*_REQUIRED, _WEIGHTS_INDEX if _WEIGHTS_INDEX in offered else _WEIGHTS]
        _refuse_if_missing(model_id, [name for name in needed if name not in offered])
        # The weights come last, so a cache that has them has everything.
        for name in (*_REQUIRED, *_OPTIONAL, _WEIGHTS_INDEX):
            if name in offered:
                folder = Path(hf_hub_download(model_id, name)).parent
        _remove_abandoned_parts(folder.parents[1])
        for name in _weight_files(folder):
            hf_hub_download(model_id, name)
    except ModelError:
        raise
    except Exception as error:  # The hub's errors and its HTTP client's share no base.
        raise ModelError(
            f"{model_id} is not a folder and could not be downloaded ({first_line(error)}). "
            "Check the name and the connection; a gated model also needs HF_TOKEN."
        ) from error
    return folder


def _remove_abandoned_parts(repository: Path) -> None:
    """Delete what interrupted downloads left. The hub neither resumes nor removes those gigabytes."""
    from filelock import FileLock

    locks = repository.parent / ".locks" / repository.name
    for part in repository.glob("blobs/*.incomplete"):
        # A download that is under way holds this lock.
        lock = FileLock(locks / f"{part.name.partition('.')[0]}.lock", blocking=False)
        with suppress(OSError), lock:
            part.unlink()


def first_line(error: BaseException | str) -> str:
    """The start of another library's message, for an error of one line."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
