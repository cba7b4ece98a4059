from .controller import PredictiveController as PredictiveController
from .loop import closed_loop as closed_loop
from .results import ControlRun as ControlRun
from .results import Plan as Plan
from .trainer import ControlModule as ControlModule
