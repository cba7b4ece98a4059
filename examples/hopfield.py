"""Run a Hopfield network whose weights grow with time, and prove that every run comes to rest."""

import torchznn as tz

network = tz.DiscreteHopfield(tz.Scaled("t", [[2, -1, 1], [1, 3, -2], [1, 2, 3]]))

print(network.certify(mode="parallel", t0=1))
network.attractors(mode="parallel", at=1).plot().savefig("hopfield.png")
