"""Follow the least-norm solution of two moving equations in three unknowns."""

import torch

import torchznn as tz

A = [["2 + sin(t)", "cos(t)", 1], [0, "2 + cos(t)", "sin(2*t)"]]
B = ["3*cos(t)", "sin(t) + 1"]
problem = tz.MatrixEquation(A, B)

sol = tz.solve(tz.DZNN(problem, gain=5.0), [2.0, -2.0, 1.5], torch.linspace(0, 10, 401))

print("Distance from the least-norm solution at the end:", float((sol.y[-1] - problem.solution(10.0)).norm()))
sol.plot().savefig("zeroing.png")
