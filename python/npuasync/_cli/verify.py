"""`npuasync verify`: a device's results beside the CPU's."""

import argparse
from dataclasses import asdict

import npuasync
from npuasync._cli.shared import compile_options, given_sample, placement_report
from npuasync._cli.terminal import print_json, spinner


def verify(options: argparse.Namespace) -> int:
    model, sample = options.model, given_sample(options)
    with spinner(f"verifying {model.name}"):
        report = npuasync.verify_sync(
            model, sample, shapes=options.shape, **compile_options(options)
        )
    if options.json:
        node = report.first_divergence
        outputs = [{"name": name} | asdict(output) for name, output in report.outputs.items()]
        described = {"ok": report.ok, "precision": report.precision, "outputs": outputs}
        described |= {
            "first_divergence": node and asdict(node),
            **placement_report(report.placement),
        }
        print_json(described)
    else:
        print(report)
    return 0 if report.ok else 1
