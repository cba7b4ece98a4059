from .controller import PredictiveController as PredictiveController
from .lightning_module import ControlModule as ControlModule
from .loop import closed_loop as closed_loop
from .results import ControlRun as ControlRun
from .results import ControlWarning as ControlWarning
from .results import Plan as Plan
from .results import Tuning as Tuning
