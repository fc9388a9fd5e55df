"""Trains an image classifier. `python train.py --help` lists the options."""

from ipu_train.cli import run

if __name__ == "__main__":
    run()
