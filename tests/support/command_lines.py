"""Parses a command line of `triptych serve`, and starts nothing."""

import functools
import shlex

import typer

from triptych.services.cli.flags import config_from
from triptych.services.cli.main import app


@functools.cache
def serve_command():
    return typer.main.get_command(app).commands["serve"]


def serve_context(line):
    return serve_command().make_context("serve", shlex.split(line))


def config_of(line):
    context = serve_context(line)
    return config_from(context, context.params["config"])


def settings_of(line):
    config = config_of(line)
    return config.model_settings(config.models[0])
