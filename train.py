"""Train, evaluate and save a detector: python train.py [OVERRIDES]. The same as `rcnn train`."""

import sys

from rcnn.cli.app import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
