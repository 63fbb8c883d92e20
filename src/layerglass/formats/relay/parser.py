"""The grammar of Relay text."""

from __future__ import annotations

import re
from typing import Any

from layerglass.base.backports import possessive
from layerglass.formats.relay import syntax
from layerglass.formats.relay.annotations import NUMBER, Tensor, number, read_attribute, read_comments, read_type
from layerglass.formats.relay.scanner import NAME, Scanner

# The printer writes an importer's names as they are: "%input.1", "%onnx::Conv_0", "%dense/kernel:0".
_SUFFIX = r"(?:[^\s:,(){}\[\];=/]++|/(?![*/])|::|:(?=\d))++"
_LOCAL = possessive(f"%{_SUFFIX}")
_GLOBAL = possessive(f"@{_SUFFIX}")
_NAMED_VARIABLE = re.compile(r"%(?!\d+$)")
_BINDING = possessive(rf"(%{_SUFFIX})\s*+=(?!=)")
_HEADER = re.compile(r'#\[version\s*=\s*"[^"\n]*"\s*\]|v\d+\.\d+\.\d+')
_DEFINITION = re.compile(r"(def|(?:extern\s+)?type)\s")
_DECLARATION = re.compile(r"(let|free_var)\s")
_KEYWORD = re.compile(r"(?:fn|if|match|True|False)\b(?!\.)\??")
_META = re.compile(r"meta\[([^\]\n]+)\]\[(\d{1,9})\]")
_KEY = possessive(r"([^\W\d][\w.-]*+)\s*+=(?!=)")
_INDEX = re.compile(r"\.(\d{1,9})\b")


def parse(scanner: Scanner) -> syntax.Module:
    return _Parser(scanner).module()


class _Parser:
    def __init__(self, scanner: Scanner) -> None:
        self._scanner = scanner

    def module(self) -> syntax.Module:
        scanner, module = self._scanner, syntax.Module()
        scanner.match(_HEADER)
        while not scanner.at_end():
            if scanner.at("#[metadata]"):
                module.metadata_at = scanner.position + len("#[metadata]")
                break
            if not (keyword := scanner.match(_DEFINITION)):
                if module.functions:
                    raise scanner.expected("'def' or 'type'")
                module.functions["main"] = self._lone_expression()
            elif keyword[1] == "def":
                name = scanner.need(_GLOBAL, "a function's @name")[0][1:]
                if name in module.functions:
                    raise scanner.error(f"@{name} is defined twice")
                if scanner.take("="):  # An external function, which has no body to show.
                    scanner.need(_META, "meta[...]")
                    module.external.add(name)
                else:
                    module.functions[name] = self._function()
            else:
                module.constructors.update(self._constructors())
        if not module.functions:
            raise scanner.error("it defines no function")
        return module

    def _lone_expression(self) -> syntax.Function:
        """What printing a function or an expression gives, as opposed to a module."""
        block = self._block()
        # It has no closing brace, but the printer ends none with an operator's name, a keyword or a temporary.
        if isinstance(block.result, syntax.Name) and not _NAMED_VARIABLE.match(block.result.text):
            raise self._scanner.error(f"it ends with the bare name {block.result.text[:16]!r}")
        if isinstance(block.result, syntax.Function) and not block.bindings:
            return block.result
        return syntax.Function([], block)

    def _constructors(self) -> list[str]:
        scanner = self._scanner
        scanner.need(NAME, "a type's name")
        self._skip_type_parameters()

        def constructor() -> str:
            name = scanner.need(NAME, "a constructor")[0]
            if scanner.take("("):
                scanner.items(lambda: read_type(scanner), ")")
            return name

        return scanner.items(constructor, "}") if scanner.take("{") else []

    def _skip_type_parameters(self) -> None:
        if self._scanner.take("["):
            self._scanner.items(self._scanner.skip_item, "]")

    def _function(self) -> syntax.Function:
        scanner = self._scanner
        parameters: list[syntax.Name] = []
        attributes: dict[str, Any] = {}

        def entry() -> None:
            if key := scanner.match(_KEY):
                attributes[key[1]] = read_attribute(scanner)
            else:
                parameters.append(self._variable())

        self._skip_type_parameters()
        scanner.expect("(")
        scanner.items(entry, ")")
        returns = read_type(scanner) if scanner.take("->") else None
        return syntax.Function(parameters, self._braced(), attributes, returns)

    def _variable(self) -> syntax.Name:
        scanner = self._scanner
        variable = syntax.Name(scanner.need(_LOCAL, "a %variable")[0])
        if scanner.take("{"):  # The device that it is on.
            scanner.items(scanner.skip_item, "}")
        declared = read_type(scanner) if scanner.take(":") else None
        variable.type = read_comments(scanner.comments)[0] or declared
        return variable

    def _braced(self) -> syntax.Block:
        self._scanner.expect("{")
        block = self._block()
        self._scanner.expect("}")
        return block

    def _block(self) -> syntax.Block:
        scanner = self._scanner
        bindings: list[tuple[syntax.Name, syntax.Expression | None]] = []
        while True:
            if shared := scanner.match(_BINDING):
                bindings.append((syntax.Name(shared[1]), self._expression()))
            elif keyword := scanner.match(_DECLARATION):
                variable = self._variable()
                if keyword[1] == "free_var":
                    bindings.append((variable, None))
                    scanner.take(";")  # Early versions print none.
                    continue
                scanner.expect("=")
                bindings.append((variable, self._expression()))
            else:
                expression = self._expression()
                if not scanner.at(";"):
                    return syntax.Block(bindings, expression)
                bindings.append((syntax.Name(""), expression))
            scanner.expect(";")
            scanner.take(";")

    def _expression(self) -> syntax.Expression:
        scanner = self._scanner
        position, depth = scanner.position, scanner.depth
        scanner.descend()
        expression = self._primary()
        while True:
            expression.position = position
            if scanner.comments:
                kind, origin = read_comments(scanner.comments)
                expression.type, expression.origin = kind or expression.type, origin or expression.origin
            if scanner.take("("):
                expression = self._call(expression)
            elif index := scanner.match(_INDEX):
                expression = syntax.Item(expression, int(index[1]))
            else:
                scanner.depth = depth
                return expression
            scanner.descend()

    def _primary(self) -> syntax.Expression:
        scanner = self._scanner
        if name := scanner.match(_LOCAL) or scanner.match(_GLOBAL):
            return syntax.Name(name[0])
        if meta := scanner.match(_META):
            return syntax.Meta(meta[1], int(meta[2]))
        if keyword := scanner.match(_KEYWORD):
            if keyword[0] == "fn":
                return self._function()
            if keyword[0] in ("True", "False"):
                return syntax.Literal(keyword[0], type=Tensor("bool", ()))
            return self._if() if keyword[0] == "if" else self._match()
        if literal := scanner.match(NUMBER):
            return syntax.Literal(literal[0], type=Tensor(number(literal)[1], ()))
        if scanner.take("("):
            return self._parenthesized()
        if scanner.at("{"):
            return self._braced()
        return syntax.Name(scanner.need(NAME, "an expression")[0])

    def _parenthesized(self) -> syntax.Expression:
        scanner = self._scanner
        if scanner.take(")"):
            return syntax.Tuple([])
        block = self._block()
        first = block if block.bindings else block.result
        if scanner.take(","):
            return syntax.Tuple([first, *scanner.items(self._expression, ")")])
        scanner.expect(")")
        return first

    def _call(self, callee: syntax.Expression) -> syntax.Call:
        scanner, call = self._scanner, syntax.Call(callee, [], {})

        def argument() -> None:
            if key := scanner.match(_KEY):
                call.attributes[key[1]] = read_attribute(scanner)
            elif isinstance(given := self._expression(), syntax.Meta) and given.table.endswith("Attrs"):
                call.attributes["attributes"] = f"meta[{given.table}][{given.index}]"
            else:
                call.arguments.append(given)

        scanner.items(argument, ")")
        return call

    def _subject(self) -> syntax.Expression:
        self._scanner.expect("(")
        return self._parenthesized()

    def _if(self) -> syntax.Choice:
        condition, taken = self._subject(), self._braced()
        self._scanner.expect("else")
        other = self._braced() if self._scanner.at("{") else syntax.Block([], self._expression())
        return syntax.Choice(
            "if", condition, [("then", syntax.Function([], taken)), ("else", syntax.Function([], other))]
        )

    def _match(self) -> syntax.Choice:
        scanner, subject = self._scanner, self._subject()

        def clause() -> tuple[str, syntax.Function]:
            variables: list[syntax.Name] = []
            label = self._pattern(variables)
            scanner.expect("=>")
            return label, syntax.Function(variables, self._block())

        scanner.expect("{")
        return syntax.Choice("match", subject, scanner.items(clause, "}"))

    def _pattern(self, variables: list[syntax.Name]) -> str:
        """Collects the variables that the pattern binds, and gives the name of its constructor."""
        scanner = self._scanner
        if scanner.at("%"):
            variables.append(self._variable())
            return "_"
        name = "_" if scanner.at("(") else scanner.need(NAME, "a pattern")[0]
        if scanner.take("("):
            scanner.items(lambda: self._pattern(variables), ")")
        return name
