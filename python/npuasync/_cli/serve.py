"""`npuasync serve`, which needs the extra of that name."""

import argparse

from npuasync._cli.shared import extra


def serve(options: argparse.Namespace) -> None:
    extra("npuasync.serve._command", "serve").run(options)
