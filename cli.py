"""The `moras` program, run from a checkout."""

from moras.cli import main

if __name__ == "__main__":
    main()
