"""Run `python train.py --help` for the settings; installed, this is `torchznn-train`."""

from torchznn.experiments.cli import train

if __name__ == "__main__":
    train()
