"""Running the command line in a subprocess."""

import sys

DASKLRR = (sys.executable, "-m", "dasklrr")
