"""The IR as text, for people who work on the compiler."""

from __future__ import annotations

from treadle.ir.schedule import schedule
from treadle.ir.sites import Site
from treadle.ir.statements import Block, Buffer, Function, Parallel, Statement, Var
from treadle.ir.values import Builtin, Const, Value


def show(function: Function) -> str:
    placed = schedule(function.body, function.results)
    numbers: dict[object, int] = {}
    lines: list[str] = []

    def name(thing: object) -> str:
        if isinstance(thing, Site):
            return f"site{thing.order}"
        if isinstance(thing, tuple):
            return f"({', '.join(map(name, thing))})"
        if isinstance(thing, Builtin):
            return f"{thing.name}.{'xyz'[thing.axis]}"
        if isinstance(thing, (Value, Var, Buffer)) and not isinstance(thing, Const):
            label = "" if getattr(thing, "args", ()) else getattr(thing, "name", "")
            return f"{label}%{numbers.setdefault(thing, len(numbers))}"
        return str(thing)

    def operations(before: Statement | None, indent: str) -> None:
        for made in placed.get(before, ()):
            lines.append(
                f"{indent}{name(made)}: {made.type} = {'fast ' * made.fast}{made.name}{name(made.args)}"
            )

    def block(body: Block, indent: str) -> None:
        for statement in body:
            operations(statement, indent)
            hidden = ("span", "type", "reductions", *statement.nested)
            fields = " ".join(name(held) for key, held in vars(statement).items() if key not in hidden)
            defines = f"{name(statement)} = " if isinstance(statement, Value) else ""
            lines.append(f"{indent}{defines}{type(statement).__name__.lower()} {fields}")
            for fold in statement.reductions if isinstance(statement, Parallel) else ():
                lines.append(
                    f"{indent}| {name(fold.results)} = {name(fold.initial)} with {name(fold.partials)}"
                )
            for position, key in enumerate(statement.nested):
                if position and getattr(statement, key):
                    lines.append(f"{indent}{key}")
                block(getattr(statement, key), indent + "  ")

    lines.append(f"function {function.name}{name(function.buffers)}{name(function.params)}")
    block(function.body, "  ")
    operations(None, "  ")
    lines.append(f"  return {name(function.results)}")
    return "\n".join(lines)
