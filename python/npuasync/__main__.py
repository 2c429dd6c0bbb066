import sys

from npuasync._cli import main

sys.exit(main())
