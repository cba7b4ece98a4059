"""Run `python simulate.py --help` for the settings; installed, this is `torchznn-simulate`."""

from torchznn.experiments.cli import simulate

if __name__ == "__main__":
    simulate()
