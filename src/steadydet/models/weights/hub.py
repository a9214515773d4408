"""Files from the Hugging Face hub. Imports no torch."""

import logging
import re
from contextlib import suppress
from pathlib import Path

import huggingface_hub

from steadydet.core.errors import InputError, first_line
from steadydet.core.host_settings import Borrowed
from steadydet.core.reporter import SILENT, Reporter
from steadydet.models.spec import WEIGHTS_FILE
from steadydet.models.weights.transformers_config import CONFIG_FILE, PREPROCESSOR_FILE

_HUB_NAME = re.compile(r"[A-Za-z0-9][\w.-]*/\w[\w.-]*")
_FILE_ENDINGS = (".pth", ".pt", ".bin", ".ckpt", ".safetensors")
_LOGGER = logging.getLogger("huggingface_hub")
_LOG_LEVEL = Borrowed(lambda: _LOGGER.level, _LOGGER.setLevel)


class DownloadError(InputError):
    pass


def is_hub_name(source: str) -> bool:
    looks_local = source.endswith(_FILE_ENDINGS) or Path(source.partition("/")[0]).exists()
    return bool(_HUB_NAME.fullmatch(source)) and not looks_local


def hub_file(repository: str, reporter: Reporter, other_way: str = "") -> Path:
    """Download a model's weights, and for a transformers model also its two config files."""
    weights = _fetched(repository, WEIGHTS_FILE, reporter, other_way)
    with weights.open("rb") as file:
        is_transformers = b".decoder.layers." in file.read(1 << 18)
    if is_transformers:
        _fetched(repository, CONFIG_FILE, SILENT, other_way)
        with suppress(DownloadError):  # Many repositories have none, and mean the usual one.
            _fetched(repository, PREPROCESSOR_FILE, SILENT, other_way)
    return weights


def download_failed(address: str, error: Exception, other_way: str) -> DownloadError:
    cause = first_line(error).partition(". ")[0][:120]
    return DownloadError(
        f"Could not download {address} ({cause}). Fetch it on a machine that can, and pass the "
        f"file with --weights FILE (to other commands, as MODEL).{other_way}"
    )


def _fetched(repository: str, file: str, reporter: Reporter, other_way: str) -> Path:
    cached = huggingface_hub.try_to_load_from_cache(repository, file)
    if isinstance(cached, str):
        return Path(cached)
    reporter.note(f"Downloading {repository}.")
    try:
        with _LOG_LEVEL:
            _LOGGER.setLevel(logging.ERROR)  # Its retries would bury our one clear message.
            return Path(huggingface_hub.hf_hub_download(repository, file))
    except Exception as error:  # The hub's errors share no base class across its versions.
        address = f"https://huggingface.co/{repository}/resolve/main/{file}"
        raise download_failed(address, error, other_way) from error
