"""Walks a jaxpr: enters calls, unrolls loops, and follows the branch that is taken."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from layerglass.runtimes.jax.arrays import to_array
from layerglass.runtimes.jax.functions import FunctionCall, grouped, log_softmax
from layerglass.runtimes.jax.kernels import ArrayKernel, body_of, inner_dtype, kernel_of, opened
from layerglass.runtimes.jax.operators import COPIES, WHOLE_FUNCTIONS, kind_of
from layerglass.runtimes.jax.places import Place, Places
from layerglass.runtimes.jax.recorder import Recorder, Term
from layerglass.runtimes.jax.weights import View, Weight, Weights
from layerglass.runtimes.trace import Kind, StepError

MOST_TURNS = 10_000


class Interpreter:
    def __init__(self, recorder: Recorder, weights: Weights) -> None:
        self._recorder, self._weights = recorder, weights
        self._places = Places()
        self._stored: dict[tuple[Weight, View | None], Term] = {}
        self._plans: dict[tuple[Any, bool], list[tuple[Any, list[Any]]]] = {}

    @property
    def weights_read(self) -> list[Weight]:
        return [weight for (weight, view), term in self._stored.items() if not view and term.value is not None]

    def weight(self, weight: Weight, view: View | None = None) -> Term:
        if (weight, view) not in self._stored:
            term = Term(weight=weight)
            if view:
                place = Place(tuple(weight.name.split(".")[:-1]))
                (term,) = self._recorder.add_step("view", ArrayKernel(view.of), [self.weight(weight)], 1, place)
            self._stored[weight, view] = term
        return self._stored[weight, view]

    def call(self, closed: Any, args: Sequence[Term], outer: Place) -> list[Term]:
        return self._walk(*opened(closed), args, outer)

    def _walk(self, jaxpr: Any, constants: Sequence[Any], args: Sequence[Term], outer: Place) -> list[Term]:
        stored = [self.weight(*self._weights.find(constant)) for constant in constants]
        known = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*stored, *args), strict=True))

        def read(atom: Any) -> Term:
            if not isinstance(atom, Literal):
                return known[atom]
            if np.ndim(atom.val):
                return self.weight(*self._weights.find(atom.val))
            return Term(
                to_array(atom.val) if isinstance(atom.val, jax.Array) else np.asarray(atom.val, atom.aval.dtype)
            )

        for equation, finished in self._plan(jaxpr, outer.differentiated):
            results = self._apply(equation, list(map(read, equation.invars)), self._places.of(equation, outer))
            known.update(zip(equation.outvars, results, strict=True))
            for variable in finished:
                del known[variable]
        return list(map(read, jaxpr.outvars))

    def _plan(self, jaxpr: Any, differentiated: bool) -> list[tuple[Any, list[Any]]]:
        """Each equation, with the variables that nothing reads after it."""
        if (jaxpr, differentiated) not in self._plans:
            equations = jaxpr.eqns if differentiated else grouped(jaxpr)
            plan: list[tuple[Any, list[Any]]] = [(x, []) for x in equations if x.outvars]  # Prints have no results.
            last = {atom: entry for entry in plan for atom in entry[0].invars if not isinstance(atom, Literal)}
            for variable in last.keys() - {atom for atom in jaxpr.outvars if not isinstance(atom, Literal)}:
                last[variable][1].append(variable)
            self._plans[jaxpr, differentiated] = plan
        return self._plans[jaxpr, differentiated]

    def _apply(self, equation: Any, inputs: list[Term], place: Place) -> list[Term]:
        add_step = self._recorder.add_step
        if isinstance(equation, FunctionCall):
            return add_step(equation.name, equation.kernel, inputs, 1, place)
        op, params = equation.primitive.name, equation.params
        if op in COPIES or (op == "convert_element_type" and equation.invars[0].aval.dtype == params["new_dtype"]):
            return inputs
        if op == "cond":
            return self.call(params["branches"][self._branch(inputs[0], params)], inputs[1:], place)
        if op == "while":
            return self._while(params, inputs, place)
        if op == "scan" and 0 < params["length"] <= MOST_TURNS:
            return self._scan(params, inputs, place)
        if body := body_of(equation):
            op = self._whole_function(equation, body[0], place)
            if op == "log_softmax" and (function := log_softmax(equation)):
                return self._apply(function, inputs, place)
            if op not in WHOLE_FUNCTIONS:
                return self._walk(*body, inputs, place)
            if not place.called and hasattr(jax.nn, op):  # A jitted function is not among its own equation's frames.
                place = place._replace(called=f"jax.nn.{op}")
        if not all(
            hasattr(atom.aval, "dtype") and type(atom.aval).__name__ != "AbstractRef" for atom in equation.outvars
        ):
            raise StepError(f"{op} gives something that is no plain array")
        return add_step(op, kernel_of(equation), inputs, len(equation.outvars), place, inner_dtype(equation))

    def _whole_function(self, equation: Any, body: Any, place: Place) -> str:
        """The name of a function that JAX itself has jitted, unless this is a part of its derivative."""
        name = str(equation.params.get("name", "")).strip("_")
        is_plain = len(equation.outvars) == 1 and not body.constvars
        if not is_plain or self._places.is_users(body.debug_info.func_filename or ""):
            return ""
        return name if not place.differentiated or kind_of(name) is Kind.RANDOM else ""

    def _branch(self, index: Term, params: dict[str, Any]) -> int:
        return int(np.clip(self._recorder.decide(index), 0, len(params["branches"]) - 1))

    def _while(self, params: dict[str, Any], inputs: list[Term], place: Place) -> list[Term]:
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carried = inputs[second:]
        for turn in range(MOST_TURNS):
            inner = place._replace(turns=f"{place.turns}while[{turn}]/")
            (going,) = self.call(params["cond_jaxpr"], inputs[:first] + carried, inner)
            if not self._recorder.decide(going).any():
                return carried
            results = self.call(params["body_jaxpr"], inputs[first:second] + carried, inner)
            # Under `vmap`, the rows that have finished keep their values.
            carried = [self._chosen(going, *pair, inner) for pair in zip(results, carried, strict=True)]
        raise StepError(f"a while loop is still running after {MOST_TURNS:,} turns")

    def _chosen(self, going: Term, new: Term, old: Term, place: Place) -> Term:
        if not going.array.ndim:
            return new
        kernel = ArrayKernel(lambda flags, new, old: np.where(flags.T, new.T, old.T).T)
        return self._recorder.add_step("where", kernel, [going, new, old], 1, place)[0]

    def _scan(self, params: dict[str, Any], inputs: list[Term], place: Place) -> list[Term]:
        add_step = self._recorder.add_step
        first, second = params["num_consts"], params["num_consts"] + params["num_carry"]
        carried, rows = inputs[first:second], []
        order = -1 if params["reverse"] else 1
        stacks = inputs[second:]
        for turn in range(params["length"])[::order]:
            inner = place._replace(turns=f"{place.turns}scan[{turn}]/")
            kernel = ArrayKernel(lambda x, turn=turn: x[turn], row=turn)
            taken = [x.rows[turn] if x.rows else add_step("slice", kernel, [x], 1, inner)[0] for x in stacks]
            results = self.call(params["jaxpr"], inputs[:first] + carried + taken, inner)
            carried = results[: params["num_carry"]]
            rows.append(results[params["num_carry"] :])
        for column in zip(*rows[::order], strict=True):
            carried += add_step("stack", ArrayKernel(lambda *xs: np.stack(xs)), column, 1, place)
            carried[-1].rows = column
        return carried
