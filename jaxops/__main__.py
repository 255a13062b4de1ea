import sys

from jaxops._cli import main

sys.exit(main())
