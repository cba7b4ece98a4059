"""All that defines one run, apart from its times and tolerances."""

from dataclasses import dataclass

from torchznn.clifford.delays.equations import Equations
from torchznn.clifford.delays.history import Start
from torchznn.clifford.delays.kernels import ExponentialKernel, Kernel
from torchznn.clifford.delays.point_delay import Delay
from torchznn.clifford.impulses import Impulses
from torchznn.clifford.timescale import TimeScale


@dataclass
class Setup:
    """A delay or a kernel that no term needs is None."""

    equations: Equations
    start: Start
    scale: TimeScale
    leakage: Delay | None
    delay: Delay | None
    kernel: ExponentialKernel | Kernel | None
    impulses: Impulses | None

    def __post_init__(self) -> None:
        #: The scale together with the times on which the history lives.
        self.past = self.scale.with_past()
        self.delays = [delay for delay in (self.leakage, self.delay) if delay]
        #: How far back the delays look.
        self.reach = max((delay.reach for delay in self.delays), default=0.0)
