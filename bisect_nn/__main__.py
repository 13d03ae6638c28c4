import sys

from bisect_nn.cli.main import main

sys.exit(main())
