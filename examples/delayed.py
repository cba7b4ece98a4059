"""Make one chaotic delayed network follow another, with gains that come with a proof."""

import torch

import torchznn as tz

weights = {"C": [1, 1], "A": [[2, -0.1], [-5, 3]], "B": [[-1.5, -0.1], [-0.2, -2.5]]}
network = tz.CliffordHopfield(tz.Clifford(0, 0), **weights, delay=1.0)
pair = tz.design_gains(network, rate=0.5)

sol = tz.solve(pair, ([0.4, 0.6], [-1.0, 3.0]), torch.linspace(0, 15, 301))

certificate = pair.certify()
print(certificate)
certificate.plot(sol).savefig("delayed.png")
