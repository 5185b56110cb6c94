"""`python -m jobrelay`."""

from jobrelay.cli.main import main

main()
