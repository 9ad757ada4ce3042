"""Refuses an option that is given two values, of which the parser would keep only the last."""

import copy
from typing import Any

from typer.core import TyperCommand, TyperOption

from triptych.runners.interface.errors import SetupError


class OneValueCommand(TyperCommand):
    """A command whose options, unless they are lists, take one value under all their spellings."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [param for param in self.params if isinstance(param, TyperOption)]
        single = [option for option in options if not option.multiple and not option.is_flag]
        parser = self.make_parser(ctx)
        for option in map(copy.copy, single):
            option.multiple = True
            option.add_to_parser(parser, ctx)
        given = parser.parse_args(list(args))[0]
        for option in single:
            if len(set(given.get(option.name or "", ()))) > 1:
                raise SetupError(f"{' or '.join(option.opts)} is given twice, and takes one value")
        return super().parse_args(ctx, args)
