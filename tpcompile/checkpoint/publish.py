"""Moving a finished export into its folder, which may hold an earlier one and the user's own files.

A loader starts from one weight file or index, so one rename switches it from the old model to the new. If the config
changes too, the old entry is taken away first: for the few renames between, the folder is refused and never mixed.
"""

import filecmp
import functools
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from safetensors import safe_open

STAGING = ".export-"
#: In a safetensors file's metadata: adapters have been merged into these weights.
MERGED = {"merged_adapters": "true"}
WEIGHTS = "model.safetensors"
_MODEL, _ADAPTER = (WEIGHTS, f"{WEIGHTS}.index.json"), "adapter_model.safetensors"
#: Loaders fall back on these. No export deletes them.
_PICKLED = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_SHARDS, _CONFIGS = "model-?????-of-?????*.safetensors", ("config.json", "adapter_config.json")


def shard_names(count: int, staging: Path) -> list[str]:
    """Return names for the weight files. They are the usual ones, unless the folder's index may still need those."""
    names = [f"model-{number:05}-of-{count:05}" for number in range(1, count + 1)]
    is_taken = any((staging.parent / f"{name}.safetensors").exists() for name in names)
    return [f"{name}{f'-{staging.name[-8:]}' * is_taken}.safetensors" for name in names]


def publish(staging: Path) -> str | None:
    """Move the files in `staging` to its parent, and return any warning. After a failure the rest stays there."""
    folder = staging.parent
    new = sorted(path.relative_to(staging) for path in staging.rglob("*") if path.is_file())
    for name in new:
        with open(staging / name, "rb+") as file:
            os.fsync(file.fileno())
    starts = [*_MODEL, _ADAPTER]
    if any((folder / name).exists() for name in _PICKLED):  # that would load under the new config
        starts.append("config.json")
    entries = [name for start in starts for name in new if name.name == start]
    stale = [name for name in _replaced(staging) if name not in new]
    configs_change = any(
        name.name in _CONFIGS and not _is_same(staging / name, folder / name) for name in (*new, *stale)
    )
    old_entries = [name for name in (*reversed(entries), *stale) if name.name in starts and configs_change]
    # An adapter cannot stand in for a model, so that is kept.
    aside = folder / f"replaced-{staging.name[-8:]}" if stale and _is_adapter(staging) else None
    warning = _warning(staging, aside)
    steps: list[Callable[[], None]] = [
        *(functools.partial(_move, folder / name, aside / name) for name in stale if aside),
        *(functools.partial(_move, folder / name, staging / "old" / name) for name in old_entries),
        *(functools.partial(_move, staging / name, folder / name) for name in new if name not in entries),
        *(functools.partial(_move, staging / name, folder / name) for name in entries),
        *(functools.partial((folder / name).unlink, missing_ok=True) for name in stale),
    ]
    try:
        _run(steps)
    except KeyboardInterrupt:
        _run(steps)
        raise
    finally:
        for leftover in () if steps else folder.glob(f"{STAGING}*"):
            shutil.rmtree(leftover, ignore_errors=True)
    return warning


def _run(steps: list[Callable[[], None]]) -> None:
    while steps:
        steps[0]()
        del steps[0]


def _move(source: Path, target: Path) -> None:
    if source.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        source.replace(target)


def _is_same(first: Path, second: Path) -> bool:
    return first.is_file() and second.is_file() and filecmp.cmp(first, second, shallow=False)


def _replaced(staging: Path) -> list[Path]:
    """Return the files of the earlier export that the new one replaces. transformers would load both together."""
    folder = staging.parent
    model = [*_MODEL, *sorted(path.name for path in folder.glob(_SHARDS))]
    if _is_adapter(staging):
        names = [*model, "config.json"] if _is_merged(folder) and not _may_be_base(folder, staging) else []
    else:
        names = [*model, _ADAPTER, "adapter_config.json"] if _has_model(staging) else []
    return [Path(name) for name in names if (folder / name).exists()]


def _is_adapter(folder: Path) -> bool:
    return (folder / "adapter_config.json").exists()


def _has_model(folder: Path) -> bool:
    return any((folder / name).exists() for name in (*_MODEL, *_PICKLED))


def _is_at(name: str, folder: Path) -> bool:
    """Whether a model's name is a path to the folder."""
    return bool(name) and Path(name).exists() and folder.exists() and folder.samefile(name)


def _may_be_base(folder: Path, staging: Path) -> bool:
    """Whether the adapter's base names the folder, or did so from another working directory."""
    base = _base_of(staging)
    return _is_at(base, folder) or (Path(base).name == folder.resolve().name and not Path(base).exists())


def _base_of(staging: Path) -> str:
    return json.loads((staging / "adapter_config.json").read_bytes()).get("base_model_name_or_path") or ""


def _is_merged(folder: Path) -> bool:
    for weights in [*folder.glob(WEIGHTS), *folder.glob(_SHARDS)][:1]:
        with safe_open(weights, "pt") as file:
            return MERGED.items() <= (file.metadata() or {}).items()
    return False


def _warning(staging: Path, aside: Path | None) -> str | None:
    """Say what a new adapter does to a model in the folder, unless that is its base."""
    folder = staging.parent
    if aside:
        return f"transformers would load the adapter on the merged model in {folder}. That has moved to {aside}."
    if _is_adapter(staging) and _has_model(folder) and (base := _base_of(staging)) and not _is_at(base, folder):
        return (
            f"{folder} holds a whole model too. transformers loads the adapter on that one, and not on {base}. "
            "Unless they are the same model, move it away."
        )
    return None
