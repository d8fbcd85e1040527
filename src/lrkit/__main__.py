"""`python -m lrkit`."""

from lrkit.cli import main

if __name__ == "__main__":
    main()
