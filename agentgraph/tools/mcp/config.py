"""Reading the file in which Claude Desktop, Claude Code, Cursor or VS Code keeps its MCP servers."""

import json
import os
import re
import shlex
import shutil
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from agentgraph.errors import GraphError
from agentgraph.models.settings import read_dotenv
from agentgraph.support.secrets import names_a_secret, register_secret
from agentgraph.support.text import shorten

MAX_CONFIG_BYTES = 2**24
_STRING = r'("(?:[^"\\\n]|\\.)*+"?)'
_COMMENT = re.compile(rf"{_STRING}|//.*|/\*(?s:.*?)(?:\*/|\Z)")
_LAST_COMMA = re.compile(rf"{_STRING}|,(?=\s*+[\]}}])")
_VARIABLE = re.compile(
    r"\$\{(?:(env|localEnv|input|config|command):(?!-))?([A-Za-z_/][\w./-]*)"
    r"(?::-((?:\$\{[^{}]*\}|[^{}])*+))?\}"
)
_VS_CODE_PROFILE = re.compile(r"/User/(profiles/[^/]+/)?(mcp|settings)\.json$")
_URL_KEYS = ("url", "serverUrl", "httpUrl")
_KINDS = {"", "stdio", "local", "http", "streamablehttp", "remote", "sse"}


class MCPConfig:
    """The `entries` of a config that are not disabled, by name."""

    def __init__(
        self, source: str | os.PathLike[str] | Mapping[str, Any], inputs: Mapping[str, str]
    ):
        path = None if isinstance(source, Mapping) else Path(source).expanduser().absolute()
        self.label = str(path or "the MCP config")
        self._folder = _project_of(path)
        data = _read(path) if path else source
        if not isinstance(data, Mapping):
            raise GraphError(
                f'{self.label} must hold an object, such as {{"mcpServers": {{...}}}}.'
            )
        servers, off = self._servers_in(data), _off_in_claude_code(data, path, self._folder)
        self.entries = {n: e for n, e in servers.items() if not (_is_off(e) or n in off)}
        self._inputs = inputs
        self._declared = {
            entry.get("id"): entry
            for part in (data, _part(data, "mcp"))
            if isinstance(part.get("inputs"), list)
            for entry in part["inputs"]
            if isinstance(entry, Mapping) and isinstance(entry.get("id"), str)
        }

    def _servers_in(self, data: Mapping[str, Any]) -> dict[str, Any]:
        # VS Code's settings have them under "mcp", and ~/.claude.json has more for each project.
        holders = [data, _part(data, "mcp"), _part(_part(data, "projects"), str(self._folder))]
        found = [
            h[key] for h in holders for key in ("mcpServers", "servers", "mcp.servers") if key in h
        ]
        if not found and any(
            isinstance(e, Mapping) and e.keys() & {"command", *_URL_KEYS} for e in data.values()
        ):
            found = [data]  # as a plugin lists them
        if not found or not all(isinstance(part, Mapping) for part in found):
            raise GraphError(
                f'{self.label} lists no MCP servers. It needs "mcpServers" or "servers", '
                "with an object for each server under its name."
            )
        # Text among them is a comment, or "$schema".
        return {n: e for part in found for n, e in part.items() if not isinstance(e, str)}

    def options(self, name: str) -> dict[str, Any]:
        """The arguments of `MCPServer` for one entry. Raises ValueError if it is bad."""
        entry = self.entries[name]
        if not isinstance(entry, Mapping):
            raise ValueError('It must be an object with a "command" or a "url".')
        entry = {**_part(entry, "transport"), **entry}
        said = entry.get("type") or entry.get("transportType") or entry.get("transport")
        kind = re.sub(r"[-_\s]", "", said.lower()) if isinstance(said, str) else ""
        if kind not in _KINDS:
            raise ValueError(
                f'It has the type {shorten(kind, 40)!r}. Use "stdio", "http" or "sse".'
            )
        variables = _Variables(self._folder, self._inputs, self._declared)
        url = next(filter(None, map(entry.get, _URL_KEYS)), None)
        if url and not (entry.get("command") and kind in ("", "stdio", "local")):
            headers = variables.texts(entry, "headers")
            options = {
                "target": variables.text(url, "url").strip(),
                "headers": {key: value.strip() for key, value in headers.items()},
                "sse": kind == "sse",
            }
        elif entry.get("command"):
            options = self._command(entry, variables)
        else:
            raise ValueError('It needs a "command" or a "url".')
        if variables.missing:
            raise ValueError(
                f"It needs {', '.join(variables.missing)}. Set that in the environment or in .env."
            )
        hidden = (_tool_names(entry, key) or () for key in ("disabledTools", "excludeTools"))
        return options | {"only": _tool_names(entry, "includeTools"), "without": [*chain(*hidden)]}

    def _command(self, entry: Mapping[str, Any], variables: "_Variables") -> dict[str, Any]:
        if str(entry.get("sandboxEnabled")).lower() == "true":
            raise ValueError(
                "It asks for VS Code's sandbox, which agentgraph does not have. To start it with "
                'all your rights, use a config without "sandboxEnabled".'
            )
        if file := entry.get("envFile"):
            variables.own |= _env_file(self._folder / _home(variables.text(file, "envFile")))
        # What the entry sets counts in its arguments too, as mcp-remote's users write it.
        variables.own |= variables.texts(entry, "env")
        if not isinstance(args := entry.get("args") or [], list):
            raise ValueError('Its "args" must be a list, such as ["-y", "a-package"].')
        given = entry["command"] if isinstance(entry["command"], list) else [entry["command"]]
        command = [_home(variables.text(word, "command")) for word in given]
        cwd = self._folder / _home(variables.text(entry.get("cwd") or "", "cwd"))
        # Cursor takes a whole command line. A path with a space in it is one that exists.
        line = command[0]
        if (
            len(command) == 1
            and " " in line
            and not (shutil.which(line) or os.path.lexists(cwd / line))
        ):
            words = [_home(word) for word in shlex.split(line, posix=os.name != "nt")]
            command = words if words and (not args or shutil.which(words[0])) else command
        command += [_home(variables.text(word, "args")) for word in args]
        return {"target": command, "env": variables.own, "cwd": cwd}


class _Variables:
    """Replaces each `${...}` in one entry by its value, and lists those that are `missing`."""

    def __init__(
        self, folder: Path, inputs: Mapping[str, str], declared: Mapping[Any, Any]
    ) -> None:
        self.missing: dict[str, None] = {}
        self.own: dict[str, str] = {}
        self._inputs, self._declared = inputs, declared
        places = ("workspaceFolder", "workspaceRoot", "CLAUDE_PLUGIN_ROOT", "CLAUDE_PROJECT_DIR")
        self._editor = dict.fromkeys(places, str(folder)) | {
            "workspaceFolderBasename": folder.name,
            "userHome": str(Path.home()),
            "cwd": str(Path.cwd()),
            "pathSeparator": os.sep,
            "/": os.sep,
        }

    def text(self, value: Any, where: str) -> str:
        if not isinstance(value, str | int | float):
            raise ValueError(f'Its "{where}" must hold text, not {type(value).__name__}.')
        return _VARIABLE.sub(self._fill, value) if isinstance(value, str) else json.dumps(value)

    def texts(self, entry: Mapping[str, Any], key: str) -> dict[str, str]:
        if not isinstance(values := entry.get(key) or {}, Mapping):
            raise ValueError(f'Its "{key}" must be an object, such as {{"NAME": "value"}}.')
        return {name: self.text(value, key) for name, value in values.items() if value is not None}

    def _fill(self, match: re.Match[str]) -> str:
        kind, name, default = match.groups()
        if kind in ("config", "command"):
            raise ValueError(
                f"It has {match[0]}, which only an editor knows. Write the value itself."
            )
        variable, declared = name, self._declared.get(name, {}) if kind == "input" else {}
        if kind == "input":
            variable = re.sub(r"\W", "_", name).upper()
            found = [self._inputs.get(name), _setting(variable), declared.get("default")]
        else:
            found = [
                self._editor.get(name) if kind is None else None,
                self.own.get(name),
                _setting(name),
            ]
        value = next((str(value) for value in found if value is not None), None)
        if not value and default is not None:
            return self.text(default, name)
        if value is None:
            purpose = f" (for {match[0]})" if kind == "input" else ""
            self.missing[f"the variable {variable}{purpose}"] = None
        elif declared.get("password") or names_a_secret(variable, for_server=True):
            register_secret(value)
        return value or ""


def _tool_names(entry: Mapping[str, Any], key: str) -> list[str] | None:
    """The tools that an entry lists under `key`, if it has that."""
    if not isinstance(names := entry.get(key), list | tuple | None):
        raise ValueError(f'Its "{key}" must be a list of names, such as ["search"].')
    return None if names is None else list(map(str, names))


def _setting(name: str) -> str | None:
    return os.environ[name] if name in os.environ else read_dotenv().get(name)


def _home(word: str) -> str:
    return f"{Path.home()}{word[1:]}" if word == "~" or word.startswith("~/") else word


def _env_file(path: Path) -> dict[str, str]:
    from dotenv import dotenv_values

    try:
        with path.open(encoding="utf-8-sig") as file:
            values = dotenv_values(stream=file, interpolate=False)
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
    else:
        return {name: value for name, value in values.items() if value is not None}
    # Raised out here, because a decoding error holds the file's bytes.
    raise ValueError(f"Cannot read its envFile {path}: {cause}.")


def _project_of(path: Path | None) -> Path:
    """The folder that relative paths start from: the working one, for a file of no project."""
    if path is None or _VS_CODE_PROFILE.search(path.as_posix()):
        return Path.cwd()
    folder = path.parent.parent if path.parent.name.startswith(".") else path.parent
    return Path.cwd() if folder == Path.home() else folder


def _read(path: Path) -> Any:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CONFIG_BYTES + 1)
        if len(text) <= MAX_CONFIG_BYTES:
            # Blanks take the place of comments, so that an error has the right line and column.
            return json.loads(_LAST_COMMA.sub(_blank, _COMMENT.sub(_blank, text)))
        cause = f"it is over the limit of {MAX_CONFIG_BYTES >> 20} MiB"
    except OSError as error:
        cause = str(error.strerror)
    except UnicodeError:
        cause = "it is not UTF-8. Save it as UTF-8"
    except json.JSONDecodeError as error:
        cause = f"it is not JSON at line {error.lineno}, column {error.colno} ({error.msg})"
    except (RecursionError, ValueError):
        cause = "it nests too deeply, or has too long a number"
    # Raised out here, because those errors hold the file's text, keys included.
    raise GraphError(f"Cannot read {path}: {cause}.")


def _blank(match: re.Match[str]) -> str:
    return match[1] or re.sub(r"[^\n]", " ", match[0])


def _part(data: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    return part if isinstance(part := data.get(key), Mapping) else {}


def _off_in_claude_code(data: Mapping[str, Any], path: Path | None, folder: Path) -> list[Any]:
    """The servers that Claude Code lists as turned off in `folder`, or in its repository.

    For those of a project's `.mcp.json`, it keeps the lists in files of its own.
    """
    root = next((up for up in (folder, *folder.parents) if (up / ".git").exists()), folder)
    folders, holders, keys = {folder, folder.resolve(), root}, [data], ["disabledMcpServers"]
    if path and path.name == ".mcp.json":
        own = os.environ.get("CLAUDE_CONFIG_DIR")
        files = [Path(own or "~", ".claude.json"), Path(own or "~/.claude", "settings.json")]
        files += [
            f / ".claude" / n for f in folders for n in ("settings.json", "settings.local.json")
        ]
        found = (_read(file) for file in map(Path.expanduser, files) if file.is_file())
        holders += [holder for holder in found if isinstance(holder, Mapping)]
        keys.append("disabledMcpjsonServers")
    holders += [_part(_part(h, "projects"), f.as_posix()) for h in holders for f in folders]
    return [
        name for h in holders for key in keys if isinstance(h.get(key), list) for name in h[key]
    ]


def _is_off(entry: Any) -> bool:
    flags = entry if isinstance(entry, Mapping) else {}
    disabled, enabled = (str(flags.get(key)).lower() for key in ("disabled", "enabled"))
    return disabled in ("true", "1") or enabled in ("false", "0")
