"""Save a learner into a run folder, and restore it."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from steadydet.core.errors import InputError, first_line
from steadydet.core.files import file_digest
from steadydet.models.spec import WEIGHTS_FILE
from steadydet.models.weight_files import write_weights
from steadydet.run.folder import STATE_FILE, RunFolder
from steadydet.run.learner import Learner

_STATE_VERSION = {"version": "1"}


def write_checkpoint(folder: RunFolder, step: int, learner: Learner) -> str:
    """Returns the SHA-256 of the weights file. Raises OSError if the disk refuses."""
    try:
        with folder.new_checkpoint(step) as partial:
            with learner.averaged() as model:
                write_weights(partial / WEIGHTS_FILE, model.state_dict(), model.spec)
            save_file(learner.state_tensors(), partial / STATE_FILE, _STATE_VERSION)
            return file_digest(partial / WEIGHTS_FILE)
    except SafetensorError as error:
        raise OSError(first_line(error)) from error


def restore_checkpoint(checkpoint: Path, learner: Learner) -> None:
    with learner.averaged() as model:
        _fill(model.state_dict(), checkpoint / WEIGHTS_FILE)
    _fill(learner.state_tensors(), checkpoint / STATE_FILE)


def _fill(tensors: dict[str, torch.Tensor], path: Path) -> None:
    try:
        with safe_open(path, "pt") as file, torch.no_grad():
            for name, tensor in tensors.items():
                tensor.copy_(file.get_tensor(name))
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"{path} is damaged or missing ({first_line(error)}). Start a new run from an "
            "earlier checkpoint with --weights FOLDER and another --out."
        ) from None
