"""How every command reads its options."""

import copy
from typing import Any

from typer.core import TyperCommand


class Command(TyperCommand):
    """It refuses two values for an option that takes one. Typer would keep the last, without a word."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        values_by_name = self._every_value(ctx, args)
        for option in self.params:
            if option.param_type_name == "option" and not option.multiple:
                values = set(values_by_name.get(option.name, ()))
                if len(values) > 1:
                    flags = " or ".join(option.opts + option.secondary_opts)
                    ctx.fail(f"{flags} takes one value, and got {len(values)}. Pass it once.")
        return super().parse_args(ctx, args)

    def _every_value(self, ctx: Any, args: list[str]) -> dict[Any, Any]:
        """By parameter, as if all options were repeatable."""
        repeatable = copy.copy(self)
        repeatable.params = list(map(copy.copy, self.params))
        for parameter in repeatable.params:
            parameter.multiple = True
        values, _, _ = repeatable.make_parser(ctx).parse_args(list(args))
        return values
