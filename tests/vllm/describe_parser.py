"""Runs in vLLM's environment. Writes what its parser has, and what it makes of command lines."""

import dataclasses
import json
import shlex
import sys
from pathlib import Path

from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.launchers.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser


def main(output, *lines):
    parser = make_arg_parser(FlexibleArgumentParser())
    flags = [
        {"spellings": action.option_strings, "nargs": action.nargs, "default": action.default}
        for action in parser._actions
        if action.option_strings
    ]
    described = {
        "flags": flags,
        "engine_args": [field.name for field in dataclasses.fields(EngineArgs)],
        "parsed": [vars(parser.parse_args(shlex.split(line))) for line in lines],
    }
    Path(output).write_text(json.dumps(described, default=str))


if __name__ == "__main__":
    main(*sys.argv[1:])
