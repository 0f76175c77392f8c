"""The ndlake command line."""

import sys

from ndlake import _native


def main() -> None:
    sys.exit(_native.main(sys.argv))


if __name__ == "__main__":
    main()
