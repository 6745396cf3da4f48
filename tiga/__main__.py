"""`python -m tiga`."""

from tiga.cli import main

raise SystemExit(main())
