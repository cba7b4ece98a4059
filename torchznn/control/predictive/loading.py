"""Reading a file that holds a model, and perhaps a controller around it."""

from torch import nn

from torchznn.control.predictive.storage import KEY
from torchznn.core.io.files import PathLike, existing_file, reading
from torchznn.learning.models import file_format
from torchznn.learning.storage import read_checkpoint, unpack


def load_model_or_controller(path: PathLike, network: nn.Module | None = None) -> nn.Module:
    content = read_checkpoint(path)
    with reading(existing_file(path), "a torchznn model; it may be damaged"):
        model = unpack(content[file_format.KEY], network)
        if KEY not in content:
            return model
        # Those who only load models are spared the import.
        from torchznn.control.predictive.controller import PredictiveController

        controller = PredictiveController(model, content[KEY]["settings"]["horizon"])
        controller.set_extra_state(content[KEY])
        return controller
