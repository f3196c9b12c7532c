"""`python -m embtool`."""

from embtool.cli.main import main

main()
