"""`python -m jitgrad` is the `jitgrad` command."""

import sys

from jitgrad.command import main

if __name__ == "__main__":
    sys.exit(main())
