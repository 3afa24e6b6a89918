"""ray job submit --working-dir . -- python ray_jobs/train.py CONFIG [key=value ...]"""

import sys

from raymill.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
