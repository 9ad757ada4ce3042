"""The entry point. Commands import torch and Ray only once they run, so --help is quick."""

import os
import sys

import typer

from triptych import __version__
from triptych.runners.interface.errors import SetupError
from triptych.services.cli import (
    ask,
    batch,
    bench,
    demo,
    deploy,
    doctor,
    plan,
    scale,
    serve,
    status,
)
from triptych.services.cli.adapter import app as adapter_commands
from triptych.services.cli.repeats import OneValueCommand
from triptych.services.cli.vllm_command import ServeCommand

app = typer.Typer(
    help="A disaggregated serving cluster for multimodal models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
LAUNCH_COMMANDS = (serve.serve, serve.run, deploy.check, deploy.deploy, deploy.undeploy)
CLIENT_COMMANDS = (ask.ask, batch.batch, status.status, scale.scale, bench.bench)
for command in (*LAUNCH_COMMANDS, *CLIENT_COMMANDS, plan.plan, doctor.doctor, demo.demo):
    app.command(cls=ServeCommand if command is serve.serve else OneValueCommand)(command)
app.add_typer(adapter_commands, name="adapter")


@app.callback(invoke_without_command=True)
def _root(version: bool = typer.Option(False, "--version", help="Show the version.")) -> None:
    if version:
        print(f"triptych {__version__}")
        raise typer.Exit


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    try:
        app()
    except SetupError as error:
        sys.exit(f"error: {error}")
