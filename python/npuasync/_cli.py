"""The arguments of the `npuasync` command."""

import argparse
import re
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import get_args

import npuasync
from npuasync import _commands
from npuasync._options import Performance
from npuasync._text import complain


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        with warnings.catch_warnings(action="always", category=npuasync.FallbackWarning):
            warnings.showwarning = lambda message, *_: complain(f"warning: {message}")
            return options.command(options) or 0
    except (npuasync.NpuError, OSError, MemoryError, ValueError) as error:
        complain(str(error))
        return 1
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="npuasync", description=npuasync.__doc__)
    parser.add_argument("--version", action="version", version=npuasync.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(command: Callable[..., int | None], summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(command.__name__, help=summary, description=summary)
        added.set_defaults(command=command)
        if command is not _commands.serve:
            added.add_argument("--json", action="store_true", help="report as JSON")
        return added

    devices = add(_commands.devices, "list devices, and why the others are absent")
    devices.add_argument(
        "--ray", action="store_true", help="print them for `ray start --resources`"
    )
    run = add(_commands.run, "run a model once")
    compile = add(_commands.compile, "compile a model into a file to deploy")
    verify = add(_commands.verify, "compare a device's results with the CPU's")
    serve = add(_commands.serve, "serve models over HTTP, by the Open Inference Protocol")
    _add_serving(serve)
    for command, device in ((run, "auto"), (compile, "qnn"), (verify, "qnn"), (serve, "auto")):
        command.add_argument(
            "--device",
            default=device,
            help=f"auto, cpu, qnn, nnapi, nnrt or an id (default: {device})",
        )
    for command in (run, compile, verify):
        command.add_argument("model", type=Path, help="a model file, in any format")
        command.add_argument("--graph", help="a graph of a context binary, or a TFLite signature")
        command.add_argument(
            "--soc-model", type=int, metavar="N", help="QNN's number of the chip (default: 60)"
        )
        command.add_argument(
            "--input",
            action="append",
            default=[],
            metavar="NAME=FILE.npy",
            help="an input; the others are generated. NAME= is optional if the model has only one",
        )
    for command in (compile, verify, serve):
        command.add_argument(
            "--shape",
            action="append",
            type=_variant,
            metavar="NAME=1x128[,NAME=...]",
            help="input shapes to compile for; repeat it for each variant",
        )
    for command in (run, compile, serve):
        command.add_argument(
            "--no-fallback",
            action="store_false",
            dest="fallback",
            default=None,
            help="fail unless the whole model is on the device",
        )
    run.add_argument("--output", type=Path, metavar="FILE.npz", help="where to save the outputs")
    compile.add_argument("-o", "--output", type=Path, required=True, metavar="FILE")
    compile.add_argument(
        "--share-weights",
        action="store_const",
        const=True,
        help="store the variants' weights once; only a real chip loads that",
    )
    compile.add_argument("--performance", choices=get_args(Performance))
    compile.add_argument(
        "--context-binary", action="store_true", help="write a plain QNN context binary instead"
    )
    return parser


def _add_serving(serve: argparse.ArgumentParser) -> None:
    add = serve.add_argument
    add("models", nargs="*", type=Path, metavar="MODEL", help="each is named after its stem")
    add("--config", type=Path, metavar="FILE.toml", help="a table of options for each model")
    add("--host", default="127.0.0.1", help="any but loopback needs a token (default: %(default)s)")
    add("--port", type=_port, default=8000, help="0 takes a free one (default: %(default)s)")
    add("--token-file", type=Path, metavar="FILE", help="the bearer token; or set NPUASYNC_TOKEN")
    add("--no-auth", action="store_true", help="serve other machines without a token")
    add("--batch", type=int, metavar="ROWS", help="let requests share runs of up to so many rows")
    add("--max-wait", type=float, default=0.0, metavar="SECONDS", help="for a fuller batch")
    add(
        "--pad",
        action="append",
        default=[],
        type=_fill,
        metavar="NAME=VALUE",
        help="an input that may be padded",
    )
    add("--max-queue", type=int, default=1024, metavar="N", help="then 429 (default: %(default)s)")
    add("--max-body", type=int, default=256, metavar="MIB", help="then 413 (default: %(default)s)")
    add(
        "--drain",
        type=int,
        default=30,
        metavar="SECONDS",
        help="for accepted requests after SIGTERM (default: %(default)s)",
    )


def _port(text: str) -> int:
    if not 0 <= int(text) <= 65535:
        raise argparse.ArgumentTypeError("a port is from 0 to 65535")
    return int(text)


def _variant(text: str) -> dict[str, tuple[int, ...]]:
    """A name may hold any character, so only a shape before a comma ends an entry."""
    entry = r"(.+?)=(\d+(?:x\d+)*)(?:,|$)"
    if not re.fullmatch(f"(?>{entry})+", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not like ids=1x128,mask=1x128")
    return {name: tuple(map(int, sizes.split("x"))) for name, sizes in re.findall(entry, text)}


def _fill(text: str) -> tuple[str, float]:
    name, _, value = text.rpartition("=")
    return name, float(value)
