"""The parameters of one step of two runs, put together from their ranks and paired."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from layerglass.base.arrays import FLOAT32_FLOOR, Array, roundoff
from layerglass.base.distance import norm, ratio
from layerglass.formats.capture.training import Group, Parameter, Sample, TrainingStep, signed_sums

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


@dataclass
class Run:
    """One step of one run, on all the ranks that were recorded."""

    ranks: dict[int, TrainingStep]
    summed: bool = False
    """Its samples are read as signed sums, because one of the two runs has nothing else."""
    twins: dict[int, int] = field(default_factory=dict)
    """Ranks that work on the same batch, as under tensor parallelism: for each, the first of them."""

    @property
    def first(self) -> TrainingStep:
        return next(iter(self.ranks.values()))

    @property
    def is_complete(self) -> bool:
        return len(self.ranks) >= self.first.world_size

    @functools.cached_property
    def parameters(self) -> dict[str, dict[int, Parameter]]:
        found: dict[str, dict[int, Parameter]] = {}
        for rank, step in self.ranks.items():
            is_wrapped = all(name.startswith("module.") for name in step.parameters)
            for name, parameter in step.parameters.items():
                parts = [part for part in name.split(".")[is_wrapped:] if part not in _WRAPPERS]
                found.setdefault(".".join(parts), {})[rank] = parameter
        return found


@dataclass
class Unit:
    """A parameter on the ranks that should agree on it. Each holds a copy, or a shard that DTensor describes."""

    name: str
    run: Run
    ranks: dict[int, Parameter]

    @property
    def first(self) -> Parameter:
        return next(iter(self.ranks.values()))

    @property
    def key(self) -> tuple[str, tuple[int, ...]]:
        return self.name, tuple(self.ranks)

    @property
    def group(self) -> Group | None:
        rank, parameter = next(iter(self.ranks.items()))
        return None if parameter.group is None else self.run.ranks[rank].groups[parameter.group]

    @property
    def roundoff(self) -> float:
        return max(roundoff(sample.dtype) for sample in self.first.samples())

    def vector(self, rank: int, sample: Sample, as_recorded: bool = False) -> Array:
        is_summed_now = self.run.summed and not self.run.ranks[rank].summed and not as_recorded
        return signed_sums(sample.values()) if is_summed_now else sample.values()

    def copies(
        self, pick: Callable[[Parameter], Sample | None], unclipped: bool = False, as_recorded: bool = False
    ) -> dict[int, Array]:
        """Each whole copy of a tensor, by the first of the ranks that hold it together."""
        parts: dict[str, list[tuple[int, Array]]] = {}
        for rank, parameter in self.ranks.items():
            if sample := pick(parameter):
                factor = parameter.clip_factor if unclipped and parameter.clip_factor else 1.0
                parts.setdefault(sample.part, []).append((rank, self.vector(rank, sample, as_recorded) / factor))
        count = max(map(len, parts.values()), default=0)
        chosen = ([part[index % len(part)] for part in parts.values()] for index in range(count))
        return {min(rank for rank, _ in copy): np.sum([vector for _, vector in copy], 0) for copy in chosen}

    def whole(self, pick: Callable[[Parameter], Sample | None], as_recorded: bool = False) -> Array | None:
        return next(iter(self.copies(pick, as_recorded=as_recorded).values()), None)

    @functools.cached_property
    def terms(self) -> dict[tuple[int, int], Array]:
        """The gradients that the backward passes gave, by rank and pass. What twin ranks both computed counts once."""
        terms: dict[tuple[int, int], Array] = {}
        firsts: dict[tuple[int, int, str], Array] = {}
        for rank, parameter in self.ranks.items():
            for number, sample in parameter.passes.items():
                vector = self.vector(rank, sample)
                first = firsts.setdefault((self.run.twins.get(rank, rank), number, sample.part), vector)
                if first is vector or apart(first, vector) > max(FLOAT32_FLOOR, 2 * roundoff(sample.dtype)):
                    terms[rank, number] = vector
        return terms

    @functools.cached_property
    def total(self) -> Array | None:
        return np.sum(list(self.terms.values()), 0) if self.terms else None

    @property
    def size_of_terms(self) -> float:
        """Rounding goes by this, however much of it cancels in the sum."""
        return math.hypot(*map(norm, self.terms.values()))


@dataclass
class Pairing:
    golden: Run
    suspect: Run
    units: tuple[list[Unit], list[Unit]]
    pairs: list[tuple[Unit, Unit]]
    """Those that hold the same elements."""
    counterparts: list[tuple[Unit, Unit]]
    """Those too, and the shards that a script has cut for itself, each with the golden's parameter of that name."""
    alone: tuple[list[str], list[str]]


def pair_parameters(golden: Run, suspect: Run, renamed: Mapping[str, str]) -> Pairing:
    """`renamed` gives the golden's path for some of the suspect's modules."""
    names = _golden_names(golden, suspect, renamed)
    pairing = Pairing(golden, suspect, ([], []), [], [], ([], []))
    pairing.alone[0].extend(name for name in golden.parameters if name not in set(names.values()))
    for name, theirs in suspect.parameters.items():
        if name not in names:
            pairing.alone[1].append(name)
            continue
        own = golden.parameters[names[name]]
        shapes = {parameter.shape or (1,) for parameter in (*own.values(), *theirs.values())}  # FSDP takes no scalar.
        sharded = len(_cohorts(own)) > 1 and not any(_is_described(parameter) for parameter in own.values())
        if len(shapes) == 1 and not sharded:
            units = [Unit(names[name], golden, own)], [Unit(name, suspect, theirs)]
            pairing.pairs.append((units[0][0], units[1][0]))
        elif {rank: p.shape for rank, p in own.items()} == {rank: p.shape for rank, p in theirs.items()}:
            cohorts = _cohorts(own)
            units = (
                [Unit(names[name], golden, cohort) for cohort in cohorts],
                [Unit(name, suspect, {rank: theirs[rank] for rank in cohort}) for cohort in cohorts],
            )
            pairing.pairs += zip(*units, strict=True)
        else:
            units = _units(names[name], golden, own), _units(name, suspect, theirs)
        pairing.units[0].extend(units[0])
        pairing.units[1].extend(units[1])
        pairing.counterparts += [(units[0][min(at, len(units[0]) - 1)], unit) for at, unit in enumerate(units[1])]
    return pairing


def _units(name: str, run: Run, ranks: dict[int, Parameter]) -> list[Unit]:
    cohorts = [ranks] if any(map(_is_described, ranks.values())) else _cohorts(ranks)
    return [Unit(name, run, cohort) for cohort in cohorts]


def _is_described(parameter: Parameter) -> bool:
    return any(sample.part for sample in parameter.samples())


def _cohorts(ranks: dict[int, Parameter]) -> list[dict[int, Parameter]]:
    """The ranks that hold the same values. Shards that start as zeros part with their first gradient."""
    found: dict[object, dict[int, Parameter]] = {}
    for rank, parameter in ranks.items():
        start = parameter.start.numbers if parameter.start else b""
        is_even = parameter.start is None or not np.ptp(np.abs(parameter.start.values())) or len(start) <= 128
        later = parameter.gradient.numbers if is_even and parameter.gradient else b""
        found.setdefault((parameter.shape, start, later), {})[rank] = parameter
    return list(found.values())


def _golden_names(golden: Run, suspect: Run, renamed: Mapping[str, str]) -> dict[str, str]:
    def moved(name: str) -> str:
        fitting = (path for path in sorted(renamed, key=len, reverse=True) if name.startswith(f"{path}."))
        return renamed[path] + name[len(path) :] if (path := next(fitting, None)) else name

    names = {name: other for name in suspect.parameters if (other := moved(name)) in golden.parameters}
    taken = set(names.values())
    names |= {name: name for name in suspect.parameters.keys() - names.keys() - taken if name in golden.parameters}
    taken = set(names.values())
    own = {name: next(iter(p.values())).shape for name, p in golden.parameters.items() if name not in taken}
    theirs = {name: next(iter(p.values())).shape for name, p in suspect.parameters.items() if name not in names}
    return names | dict(zip(theirs, own, strict=True)) if list(own.values()) == list(theirs.values()) else names


def apart(golden: Array, suspect: Array) -> float:
    return 0.0 if np.array_equal(golden, suspect, equal_nan=True) else ratio(norm(suspect - golden), norm(golden))


def pooled(pairs: Iterable[tuple[Array | None, Array | None]]) -> float:
    """The relative error of many tensors, taken as one."""
    both = [(own, theirs) for own, theirs in pairs if own is not None and theirs is not None]
    return apart(*(np.concatenate(side) for side in zip(*both, strict=True))) if both else 0.0


def fitted(target: Array, basis: Sequence[Array]) -> tuple[list[float], float]:
    """The factors with which the basis comes closest to the target, and the norm of what is left."""
    matrix = np.stack(basis, 1)
    if not (np.isfinite(matrix).all() and np.isfinite(target).all()):
        return [math.nan] * len(basis), math.inf
    sizes = np.linalg.norm(matrix, axis=0)
    sizes[sizes == 0] = 1
    factors = np.linalg.lstsq(matrix / sizes, target, rcond=1e-10)[0] / sizes
    return factors.tolist(), norm(target - matrix @ factors)
