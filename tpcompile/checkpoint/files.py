"""Finding a model's weight files, and opening them as lazy tensors."""

import functools
import json
import os
import weakref
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from tpcompile.checkpoint import huggingface, lazy, quantized
from tpcompile.checkpoint.lazy import Index, Lazy


def find(name_or_folder: str | os.PathLike[str]) -> list[Path]:
    """Return the safetensors files of a file, an index, a folder or a hub name."""
    path = Path(name_or_folder).expanduser()
    if not path.exists():
        path = huggingface.download(str(name_or_folder))
    if path.is_dir():
        usual = [path / "model.safetensors", path / "model.safetensors.index.json"]
        found = [file for file in usual if file.is_file()][:1] or sorted(path.glob("*.safetensors.index.json"))
        found = found or sorted(path.glob("*.safetensors"))
        if len(found) != 1:
            what = (
                "no safetensors file" if not found else f"several sets of weights ({', '.join(f.name for f in found)})"
            )
            raise FileNotFoundError(
                f"{path} holds {what}. Name one file or index. For tpcompile.save's folders, use load."
            )
        path = found[0]
    if path.suffix != ".json":
        return [path]
    return [path.parent / name for name in sorted(set(json.loads(path.read_bytes())["weight_map"].values()))]


def tensors_in(model: nn.Module, files: list[Path]) -> dict[str, Tensor]:
    """Return the files' tensors by their stored keys. A quantized one and its scales are one tensor of dense values."""
    stored = {key: tensor for file in files for key, tensor in _opened(file).items()}
    joined = quantized.joined(stored, files[0].parent, model)
    return {key: tensor.whole() if key.endswith("_extra_state") else tensor for key, tensor in joined.items()}


class _Held:
    """A file that stays open, so that its tensors keep their values when it is replaced or deleted."""

    def __init__(self, file: Path) -> None:
        self.file, self.number = file, os.open(file, os.O_RDONLY)
        self.written = os.fstat(self.number).st_mtime_ns
        weakref.finalize(self, os.close, self.number)

    def path(self) -> str:
        if os.fstat(self.number).st_mtime_ns != self.written:
            raise OSError(f"{self.file} has been written to since its model was loaded, and before it was read.")
        return f"/dev/fd/{self.number}"


def _opened(file: Path) -> dict[str, Lazy]:
    if file.suffix == ".bin":
        from transformers.modeling_utils import load_state_dict

        return {key: lazy.of(tensor) for key, tensor in load_state_dict(str(file)).items()}
    try:
        with safe_open((held := _Held(file)).path(), "pt") as opened:
            parts = {key: opened.get_slice(key) for key in opened.keys()}  # noqa: SIM118
            # A part without elements tells the dtype, which safetensors spells in its own way.
            dtypes = {
                key: (part[:0] if all(part.get_shape() or [0]) else part[...]).dtype for key, part in parts.items()
            }
            return {
                key: Lazy(part.get_shape(), dtypes[key], functools.partial(_read, held, key))
                for key, part in parts.items()
            }
    except SafetensorError as error:
        raise ValueError(f"{file} is truncated or is not a safetensors file: {error}") from error


def _read(file: _Held, key: str, index: Index) -> Tensor:
    with safe_open(file.path(), "pt") as opened:  # opened each time, so that its pages do not stay mapped
        return opened.get_slice(key)[index] if index and all(span.stop for span in index) else opened.get_tensor(key)
