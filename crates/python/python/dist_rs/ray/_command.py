"""The `dist-ray` command."""

import argparse
import sys

import ray

from .. import Error
from ._job import run


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError("write NAME=VALUE")
    return name, value


def main() -> int:
    parser = argparse.ArgumentParser(description="Start the ranks of any program on a running Ray cluster.")
    parser.add_argument("-n", "--ranks", type=int, required=True)
    parser.add_argument("--cpus", type=float, default=1, help="for each rank (default: 1)")
    parser.add_argument("--gpus", type=int, default=0, help="for each rank (default: 0)")
    parser.add_argument(
        "--strategy", default="PACK", choices=["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"]
    )
    parser.add_argument("--env", type=_variable, action="append", default=[], metavar="NAME=VALUE")
    parser.add_argument("--placement-timeout", type=float, default=1800, metavar="SECONDS")
    parser.add_argument(
        "--address", default="auto", help="the cluster's (default: RAY_ADDRESS, or the local one)"
    )
    parser.add_argument("program")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = vars(parser.parse_args())
    command = [options.pop("program"), *options.pop("arguments")]
    try:
        with ray.init(options.pop("address")):
            run(command, env=dict(options.pop("env")), **options)
    except (Error, ConnectionError) as error:
        print(f"dist-ray: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
