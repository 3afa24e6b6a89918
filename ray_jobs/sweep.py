"""ray job submit --working-dir . -- python ray_jobs/sweep.py CONFIG [key=value ...]"""

import sys

from raymill.cli import main

if __name__ == "__main__":
    main(["sweep", *sys.argv[1:]])
