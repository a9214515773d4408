"""Find, download and read weight files. Nothing here unpickles code."""

import logging
import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torchvision.models import get_model_weights

from steadydet.core.errors import InputError, first_line
from steadydet.core.model_names import COCO_MODELS, ModelName
from steadydet.core.problems import Say
from steadydet.models.backbone import timm_settings
from steadydet.models.spec import SPEC_KEY, WEIGHTS_FILE, ModelSpec, stored_spec
from steadydet.models.tensor_file import write_tensors

_HUB_NAME = re.compile(r"[A-Za-z0-9][\w.-]*/\w[\w.-]*")
_FILE_ENDINGS = (".pth", ".pt", ".bin", ".ckpt", ".safetensors")
_WRAPPER_KEYS = ("model", "state_dict", "model_state_dict")


class DownloadError(InputError):
    pass


class Weights(NamedTuple):
    path: Path
    tensors: dict[str, Tensor]  # Mapped from the file wherever its format allows.
    spec: ModelSpec | None  # Only our own checkpoints have one.


def is_hub_name(source: str) -> bool:
    looks_local = source.endswith(_FILE_ENDINGS) or Path(source.partition("/")[0]).exists()
    return bool(_HUB_NAME.fullmatch(source)) and not looks_local


def imagenet_file(name: ModelName, say: Say) -> Path:
    if repository := timm_settings(name).hf_hub_id:
        return hub_file(repository, say)
    raise InputError(
        f"timm has no pretrained weights for {name.backbone}. "
        "Pass --weights FILE, or --weights none to train from scratch."
    )


def hub_file(repository: str, say: Say) -> Path:
    cached = huggingface_hub.try_to_load_from_cache(repository, WEIGHTS_FILE)
    if isinstance(cached, str):
        return Path(cached)
    say(f"Downloading {repository}.")
    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    logger.setLevel(logging.ERROR)  # Its retries would bury our one clear message.
    try:
        return Path(huggingface_hub.hf_hub_download(repository, WEIGHTS_FILE))
    except Exception as error:  # The hub's errors share no base class across its versions.
        address = f"https://huggingface.co/{repository}/resolve/main/{WEIGHTS_FILE}"
        raise _download_failed(address, error) from error
    finally:
        logger.setLevel(level)


def coco_file(name: ModelName, say: Say) -> Path:
    if not (builder := name.coco_builder):
        raise InputError(
            f"torchvision has no COCO weights for {name.text}. "
            f"Use --weights imagenet, or one of: {', '.join(COCO_MODELS)}."
        )
    address = get_model_weights(builder).COCO_V1.url
    path = Path(torch.hub.get_dir()) / "checkpoints" / address.rpartition("/")[2]
    if not path.exists():
        say(f"Downloading {address}.")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            digest_start = path.stem.rpartition("-")[2]
            torch.hub.download_url_to_file(address, str(path), digest_start, progress=False)
        except Exception as error:  # Sockets, HTTP, the disk and the hash all fail differently.
            raise _download_failed(address, error, " Or start from --weights imagenet.") from error
    return path


def read_weights(path: Path) -> Weights:
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
        return _read_safetensors(path) if is_safetensors else _read_torch(path)
    except OSError as error:
        cause = error.strerror or first_line(error)
    except pickle.UnpicklingError:
        cause = "it holds more than tensors, and code in a weights file is never run"
    except (SafetensorError, RuntimeError, EOFError, ValueError, KeyError, IndexError) as error:
        cause = first_line(error)
    raise InputError(
        f"{path}: cannot read these weights ({cause}). "
        "Give a whole .safetensors file, or one made by torch.save(model.state_dict())."
    )


def write_weights(
    path: Path, tensors: dict[str, Tensor], spec: ModelSpec, notes: Mapping[str, str] | None = None
) -> str:
    """Returns the file's SHA-256. `notes` join its metadata."""
    return write_tensors(path, tensors, {SPEC_KEY: spec.model_dump_json(), **(notes or {})})


def _read_safetensors(path: Path) -> Weights:
    with safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    return Weights(path, tensors, stored_spec(path))


def _read_torch(path: Path) -> Weights:
    stored = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    for key in _WRAPPER_KEYS:
        if isinstance(stored, Mapping) and isinstance(stored.get(key), Mapping):
            stored = stored[key]
    if not isinstance(stored, Mapping) or not all(map(torch.is_tensor, stored.values())):
        raise ValueError("it is not a state dict")
    tensors = {str(name).removeprefix("module."): value for name, value in stored.items()}
    return Weights(path, tensors, None)


def _download_failed(address: str, error: Exception, other_way: str = "") -> DownloadError:
    return DownloadError(
        f"Could not download {address} ({first_line(error)[:120]}). Fetch it on a machine that "
        f"can, and pass the file with --weights FILE (to `eval`, as its MODEL).{other_way}"
    )
