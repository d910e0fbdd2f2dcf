"""The timeline job for Spark: `spark-submit workflows/timeline.py LOGS... --output DIR`.

It takes the options of `reagent-lite timeline`. Only the driver needs reagent-lite installed.
"""

import sys

from reagent_lite.cli import main

if __name__ == "__main__":
    sys.argv[1:1] = ["timeline", "--engine", "spark"]
    main()
