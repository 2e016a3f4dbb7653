"""The entry point of `python -m qulymph`."""

from qulymph.cli.main import main

main()
