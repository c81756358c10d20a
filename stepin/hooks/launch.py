"""The program that a command hook runs. It only imports the client, whose compiled form Python can then cache.

Compiling the client for every tool call would make the hook take half as long again.
"""

import os
import sys

if __name__ == "__main__":
    # As `stepin.client`, it would bring the package's own imports with it. The standard library comes first.
    sys.path.append(os.path.dirname(os.path.dirname(__file__)))
    sys.exit(__import__("client")._main(*sys.argv[1:]))
