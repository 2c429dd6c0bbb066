"""The arguments of the `npuasync` command."""

import argparse
import atexit
import gc
import importlib
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import get_args

import npuasync
from npuasync._options import Performance
from npuasync._text import complain

type Parser = argparse.ArgumentParser
type _Group = Callable[[Parser], object]


def main(arguments: Sequence[str] | None = None) -> int:
    # The interpreter's last collections would take longer than loading a small model.
    atexit.register(gc.freeze)
    arguments = sys.argv[1:] if arguments is None else arguments
    options = _parser(arguments).parse_args(arguments)
    try:
        with warnings.catch_warnings(action="default", category=npuasync.FallbackWarning):
            warnings.showwarning = lambda message, *_: complain(f"warning: {message}")
            # Each command is a function in a module of its name, and returns any exit status but 0.
            module = importlib.import_module(f"{__name__}.{options.command}")
            return int(getattr(module, options.command)(options) or 0)
    except (npuasync.NpuError, OSError, MemoryError, ValueError) as error:
        complain(str(error))
        return 1
    except KeyboardInterrupt:
        return 130


def _parser(arguments: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="npuasync", description=npuasync.__doc__, suggest_on_error=True
    )
    parser.add_argument("--version", action="version", version=npuasync.__version__)
    parsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(command: str, summary: str, groups: list[_Group]) -> None:
        added = parsers.add_parser(command, help=summary, description=summary)
        added.set_defaults(command=command)
        # The flags of all commands take longer to add than a small model takes to load.
        for group in groups if command in arguments else ():
            group(added)

    auto, qnn, model = _device("auto"), _device("qnn"), [_json, _model]
    add("devices", "list devices, and why the others are absent", [_json, _surveying])
    add(
        "inspect",
        "show a model's tensors and operators, and where they run",
        [*model, _device(None), _shapes, _inspecting],
    )
    add("run", "run a model once", [*model, auto, _inputs, _fallback, _running])
    add(
        "compile",
        "compile a model into a file to deploy",
        [*model, qnn, _inputs, _shapes, _fallback, _compiling],
    )
    add("verify", "compare a device's results with the CPU's", [*model, qnn, _inputs, _shapes])
    add(
        "bench",
        "time a model on each device, and recommend settings",
        [*model, _inputs, _shapes, _timing],
    )
    add(
        "serve",
        "serve models over HTTP, by the Open Inference Protocol",
        [auto, _shapes, _fallback, _serving],
    )
    add("cache", "list or clear the compile cache", [_json, _caching])
    return parser


def _json(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="report as JSON")


def _model(parser: Parser) -> None:
    add = parser.add_argument
    add("model", type=Path, help="a model file, in any format")
    add("--graph", help="a graph of a context binary, or a TFLite signature")
    add("--soc-model", type=int, metavar="N", help="QNN's number of the chip (default: 60)")


def _device(default: str | None) -> _Group:
    text = "auto, cpu, qnn, nnapi, nnrt or an id" + (f" (default: {default})" if default else "")
    return lambda parser: parser.add_argument("--device", default=default, help=text)


def _inputs(parser: Parser) -> None:
    text = "an input; the others are generated. NAME= is optional if the model has only one"
    parser.add_argument("--input", action="append", default=[], metavar="NAME=FILE.npy", help=text)


def _shapes(parser: Parser) -> None:
    form, text = "NAME=1x128[,NAME=...]", "input shapes; repeat it for each variant to compile"
    parser.add_argument("--shape", action="append", type=_variant, metavar=form, help=text)


def _fallback(parser: Parser) -> None:
    text = "fail unless the whole model is on the device"
    parser.add_argument(
        "--no-fallback", action="store_false", dest="fallback", default=None, help=text
    )


def _surveying(parser: Parser) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    add("--check", action="store_true", help="test common operators on each device")
    add("--ray", action="store_true", help="print them for `ray start --resources`")


def _inspecting(parser: Parser) -> None:
    text = "draw the nodes, coloured by device, as .svg, .png or .pdf"
    parser.add_argument("--picture", type=Path, metavar="FILE", help=text)


def _running(parser: Parser) -> None:
    parser.add_argument("--output", type=Path, metavar="FILE.npz", help="where to save the outputs")


def _compiling(parser: Parser) -> None:
    add, sharing = (
        parser.add_argument,
        "store the variants' weights once; only a real chip loads that",
    )
    add("-o", "--output", type=Path, required=True, metavar="FILE")
    add("--share-weights", action="store_const", const=True, help=sharing)
    add("--performance", choices=get_args(Performance.__value__))
    add("--context-binary", action="store_true", help="write a plain QNN context binary instead")


def _timing(parser: Parser) -> None:
    add, usual = parser.add_argument, " (default: %(default)s)"
    add("--device", action="append", help="to time beside the CPU (default: all real hardware)")
    add("--batch", type=_counts, default="1,8,32", metavar="N,...", help="1 is none" + usual)
    add("--callers", type=_counts, default="1,4,16,64", metavar="N,...", help="at once" + usual)
    add("--seconds", type=float, default=1.0, help="for each measurement" + usual)
    add("--plot", type=Path, metavar="FILE", help="draw latency against throughput")
    add("--trace", type=Path, metavar="FILE.json", help="profile the fastest setting, for Perfetto")


def _caching(parser: Parser) -> None:
    parser.add_argument("action", nargs="?", choices=["list", "clear"], default="list")
    parser.add_argument("--folder", type=Path, help="another than the usual one")


def _serving(parser: Parser) -> None:
    add = parser.add_argument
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


def _counts(text: str) -> list[int]:
    return sorted({int(it) for it in text.split(",")})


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
