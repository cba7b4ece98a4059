"""`tz.load`: one door to every file that torchznn writes."""

import zipfile
from typing import Any

from torch import nn

import torchznn
from torchznn.core.io.files import PathLike, existing_file, read_arrays, reading
from torchznn.core.results.base import HEADER, restore


def load(path: PathLike, network: nn.Module | None = None) -> Any:
    """Restore a saved result, model or controller, or the model in a checkpoint of train.py.

    Nothing in the file is executed. Tensors come back on the CPU, in the precision they were saved in.

    Args:
        path: the file.
        network: for a model built on your own module, a fresh instance of that module.

    >>> tz.Certificate("unknown", "No test applies.").save("verdict.npz")
    >>> tz.load("verdict.npz").verdict
    'unknown'
    """
    file = existing_file(path)
    with reading(file, "a torchznn result, model or checkpoint; it may be damaged"):
        with zipfile.ZipFile(file) as archive:
            is_result = f"{HEADER}.npy" in archive.namelist()
        if is_result:
            # Defining a result's class is what registers it.
            for name in torchznn.__all__:
                getattr(torchznn, name)
            return restore(read_arrays(file), file)
    from torchznn.control.predictive.loading import load_model_or_controller

    return load_model_or_controller(file, network)
