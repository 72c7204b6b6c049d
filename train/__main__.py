"""python -m train RECIPE | fine-tune | lobes | classical | calibrate | evaluate | experiment NAME | report"""

import sys

import torch

from train.cli import main

if __name__ == "__main__":
    # A CPU computes slowly with subnormal gradients. The setting is per process, so it is not made in `main`.
    torch.set_flush_denormal(True)
    sys.exit(main())
