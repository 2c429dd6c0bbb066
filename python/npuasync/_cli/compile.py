"""`npuasync compile`: a model becomes an export or a context binary."""

import argparse

import npuasync
from npuasync._cli.shared import compile_options, given_sample, placement_report
from npuasync._cli.terminal import print_json, say, spinner
from npuasync._options import absolute


def compile(options: argparse.Namespace) -> None:
    if options.output.exists() and options.output.samefile(options.model):
        raise ValueError("the output would replace the model")
    with (
        spinner(f"compiling {options.model.name}"),
        npuasync.compile_sync(
            options.model,
            fallback=False if options.context_binary else options.fallback,
            shapes=options.shape,
            performance=options.performance,
            sample=given_sample(options),
            **compile_options(options),
        ) as session,
    ):
        if not session.placement and any(
            not isinstance(size, int)
            for spec in session.inputs
            for size in ([None] if spec.shape is None else spec.shape)
        ):
            shapes = ", ".join(f"{spec.name!r} {spec.shape}" for spec in session.inputs)
            raise ValueError(f"the model has free dimensions, so it needs --shape: {shapes}")
        session._core.export(absolute(options.output), options.context_binary).join()
    size = options.output.stat().st_size
    if options.json:
        report = {"device": session.device, "bytes": size, **placement_report(session.placement)}
        print_json(report)
        return
    print(session.placement)
    say(f"wrote {options.output}, {size:,} bytes")
