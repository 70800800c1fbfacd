"""Compiles the kernels ahead of their first use."""

import sys

from model.kernels.build import BuildError, build_library

if __name__ == "__main__":
    try:
        print(f"The CPU kernels are ready in {build_library()}")
    except BuildError as error:
        # Only a warning, because the server can run without the kernels.
        print(f"warning: {error.warning}", file=sys.stderr)
