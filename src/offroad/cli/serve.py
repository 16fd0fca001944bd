"""`offroad serve`: speech over HTTP."""

import argparse
import os
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path

from offroad.cli import _model


def _within(least: int, most: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"it must be from {least} to {most}, not {text}")
        return int(text)

    return number


# Flag, least, most, default and help.
_NUMBERS = [
    ("--port", 0, 65535, 8000, "0 takes any free port"),
    ("--slots", 1, 1024, 8, "how many requests are generated at once"),
    ("--queue", 0, 100_000, 64, "how many more may wait, before 503"),
    ("--max-characters", 1, 1_000_000, 4096, "the longest text of a request"),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _model.add_arguments(parser)
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    for flag, least, most, default, description in _NUMBERS:
        parser.add_argument(
            flag,
            type=_within(least, most),
            default=default,
            metavar="N",
            help=f"{description} (default: {default})",
        )
    parser.add_argument(
        "--voices", type=Path, metavar="DIR", help="a folder of voices, such as Fish's references/"
    )
    parser.add_argument(
        "--api-key", default=os.environ.get("OFFROAD_API_KEY"), metavar="KEY",
        help="the bearer token that clients must send (default: $OFFROAD_API_KEY, or none)",
    )  # fmt: skip


def main(arguments: argparse.Namespace) -> int:
    try:
        if (key := arguments.api_key) is not None and not (key and key == key.strip() and key.isprintable()):
            raise ValueError("the API key is empty, or has a line break or an outer space")
        from offroad.speech.server import process, service

        settings = service.Settings(
            arguments.model, arguments.slots, arguments.queue, arguments.max_characters, arguments.voices, key
        )
        server = process.Server(settings, arguments.host, arguments.port)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except _model.FAILURES as error:
        return _model.report(error)

    status = 1
    try:
        status = 0 if server.serve_until_stopped(lambda: _model.load(arguments, arguments.slots)) else 1
    except _model.FAILURES as error:
        status = _model.report(error)
    except Exception:
        traceback.print_exc()
    # Python aborts if it shuts down around a thread that is inside torch, and loading cannot be interrupted.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
