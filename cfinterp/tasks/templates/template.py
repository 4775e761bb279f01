"""A graph of classes with a text whose slots show them: its words, its prompts and its own steps."""

import hashlib
import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from cfinterp.causal import Graph
from cfinterp.causal.graph import Values, Wired
from cfinterp.errors import InputError, require, require_choice
from cfinterp.tasks.batch import HELD_OUT_LATENT
from cfinterp.tasks.graphs.declaration import fixed_draws

Words = Sequence[str] | Callable[..., str]
SLOT = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")
ALL = "prompt"
"""The latent that holds every node, so that an algorithm's variable can have its node's name."""
MOST_WORDS, FEWEST_TO_HOLD_OUT, HELD_OUT = 200_000, 40, 5
"""One prompt in `HELD_OUT` is never trained on, if there are enough different ones."""
_PRIME = 2**31 - 1


class Table(NamedTuple):
    """The words of one slot, or of the answer."""

    parents: tuple[str, ...]
    words: list[str]
    places: Int[Tensor, "..."]
    """For each class of each parent, a place in `words`."""

    def look_up(self, nodes: Values) -> Int[Tensor, " batch"]:
        """Each prompt's place in `words`."""
        like = next(iter(nodes.values()))
        return self.places.to(like.device)[tuple(nodes[p] for p in self.parents)].expand(len(like))


class Template:
    """What `from_template` was given, checked.

    Attributes:
        pieces: The text cut at its slots. The odd entries are the slots' names.
        positions: The name of each slot's position. A second `{name}` is called `name_2`.
        classes: The number of classes of each node.
        tables: The words of each slot.
        answers: The words of the answer. Its first parent is the answer's node.
    """

    def __init__(self, graph: Graph, text: str, answer: str, words: Mapping[str, Words]) -> None:
        self.graph, self.text, self.answer, self.words = graph, text, answer, dict(words)
        require_choice("answer node", answer, graph.nodes)
        self.pieces = _cut(text)
        self.slots = self.pieces[1::2]
        require(self.slots, f"The text needs a slot, such as {{{next(iter(graph.nodes))}}}.")
        require(
            not {ALL, HELD_OUT_LATENT} & set(graph.nodes) and "query" not in self.slots,
            f"No node may be called {ALL!r} or {HELD_OUT_LATENT!r}, and no slot 'query'. Rename it.",
        )
        for slot in self.slots:
            require_choice(
                "slot", slot, [*graph.nodes, *words], "Add a node, or an entry to `words`."
            )
        for name in words:
            require_choice("slot or answer", name, [*self.slots, answer], "It is a key of `words`.")
        self.positions: list[str] = []
        for slot in self.slots:
            later = (f"{slot}_{i}" for i in itertools.count(2) if f"{slot}_{i}" not in self.slots)
            self.positions.append(
                next(n for n in itertools.chain([slot], later) if n not in self.positions)
            )
        roots = {
            name: fixed_draws(root, name, False).reshape(-1, 1)
            for name, root in graph.roots.items()
        }
        self.survey = self.run(roots)
        rare = self.run(self._rare_roots())
        self.classes = {n: int(max(v.max(), rare[n].max())) + 1 for n, v in self.survey.items()}
        self.tables = {slot: self._table(slot, "") for slot in self.slots}
        self.answers = self._table(
            answer, (" " if " " in text and not text[-1].isspace() else ""), answer
        )
        require(self.classes[answer] > 1, f"The answer {answer!r} is always 0. It must vary.")

    def _rare_roots(self) -> Values:
        """Every combination of the roots' classes, or if those are too many, their extremes."""
        roots, levels = self.graph.roots, torch.tensor([1e-9, 1 - 1e-9], dtype=torch.float64)
        ends = {name: root.quantile(levels).long().tolist() for name, root in roots.items()}
        if math.prod(high - low + 1 for low, high in ends.values()) > MOST_WORDS:
            high = {name: v > v.float().mean() for name, v in self.survey.items()}
            return {name: torch.tensor(ends[name])[high[name].long()] for name in roots}
        grids = torch.meshgrid(*(torch.arange(a, b + 1) for a, b in ends.values()), indexing="ij")
        return dict(zip(roots, grids, strict=True))

    def draw(self, size: int, generator: torch.Generator) -> Values:
        """Roots, each [size, 1]."""
        return {name: root.sample(generator, size, 1) for name, root in self.graph.roots.items()}

    def run(self, roots: Values) -> Values:
        """Every node's class, [size]."""
        values = self.graph.run({name: v.reshape(-1, 1).float() for name, v in roots.items()})
        for name, value in values.items():
            limit = vars(self).get("classes", {}).get(name, math.inf)
            require(
                ((value == value.round()) & (value >= 0)).all(),
                f"A template's nodes are classes 0, 1, 2, ..., and {name!r} is not. Use "
                "causal.Categorical or causal.Bernoulli for roots, and whole numbers in equations.",
            )
            require(
                value.max() < limit,
                f"The node {name!r} took the class {int(value.max())}, which is too rare to have "
                "been given a word. Make it more frequent, or clamp the node.",
            )
        return {name: value[:, 0].long() for name, value in values.items()}

    def written(self, nodes: Values) -> list[list[str]]:
        """Each prompt's `pieces`, with words in the slots."""
        columns = [[piece] * len(nodes[self.answer]) for piece in self.pieces]
        for place, slot in enumerate(self.slots):
            table = self.tables[slot]
            columns[2 * place + 1] = [table.words[i] for i in table.look_up(nodes).tolist()]
        return list(map(list, zip(*columns, strict=True)))

    @cached_property
    def holds_out(self) -> bool:
        """Whether there are enough different prompts to keep some out of training."""
        return len(self._hashes(self.survey, 0).unique()) >= FEWEST_TO_HOLD_OUT

    def is_held_out(self, nodes: Values) -> Bool[Tensor, " batch"]:
        """Whether each prompt is kept out of training."""
        return self._hashes(nodes, self._salt) % HELD_OUT == 0

    def _hashes(self, nodes: Values, salt: int) -> Int[Tensor, " batch"]:
        mixed = torch.full_like(nodes[self.answer], 7919 * (salt + 1))
        for table in self.tables.values():
            mixed = (48271 * (mixed + table.look_up(nodes)) + 12345) % _PRIME
            mixed = mixed * mixed % _PRIME
        return mixed

    @cached_property
    def _salt(self) -> int:
        """The split that changes the classes' frequencies least."""

        def imbalance(salt: int) -> float:
            held = self._hashes(self.survey, salt) % HELD_OUT == 0
            gaps = (
                v[held].bincount(minlength=self.classes[n]) * HELD_OUT
                - v.bincount(minlength=self.classes[n])
                for n, v in self.survey.items()
            )
            return sum(int(gap.square().sum()) for gap in gaps)

        return min(range(32), key=imbalance)

    @cached_property
    def shown(self) -> set[str]:
        """The nodes that a slot shows alone, with a word of its own for each class."""
        alone = (
            t for t in self.tables.values() if len(t.parents) == 1 and len(t.words) == len(t.places)
        )
        return {table.parents[0] for table in alone} - {self.answer}

    def reader(self, name: str) -> Wired:
        """A node of an algorithm that is this node of the world."""
        return Wired([ALL], partial(torch.select, dim=1, index=list(self.graph.nodes).index(name)))

    @cached_property
    def steps(self) -> Graph:
        """The graph's own way from what the slots show to the answer."""
        graph, given = self.graph, {s for s in self.slots if s in self.graph.nodes} - {self.answer}
        used = graph.ancestors(self.answer, stop_at=given) - given

        def step(name: str, *parents: Tensor) -> Tensor:
            node, values = graph.nodes[name], (parent[:, None].float() for parent in parents)
            assert callable(node)
            return node(**dict(zip(graph.parents[name], values, strict=True)))[:, 0].long()

        nodes = {
            name: Wired(graph.parents[name], partial(step, name))
            if graph.parents[name]
            else self.reader(name)
            for name in (*(name for name in graph.order if name in used), self.answer)
        }
        last = "output" if "answer" in graph.nodes else "answer"
        return Graph(**nodes | ({} if used else {last: Wired([self.answer], torch.clone)}))

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the prompts, the answers and the vocabulary."""
        some = {name: value[:512] for name, value in self.survey.items()}
        words = [table.words for table in (*self.tables.values(), self.answers)]
        facts = self.written(some), some[self.answer].tolist(), words
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]

    def _table(self, name: str, space: str, *first: str) -> Table:
        given = self.words.get(name)
        if callable(given):
            own = Graph(word=given).parents["word"]
            for parent in own:
                require_choice(
                    "node", parent, self.graph.nodes, f"It is an argument of words[{name!r}]."
                )
        else:
            own = (name,)
            require_choice(
                "node", name, self.graph.nodes, "A list of words is indexed by its node."
            )
            require(
                given is None
                or (isinstance(given, list | tuple) and len(given) >= self.classes[name]),
                f"words[{name!r}] must be a function, or a list with a word for each of the node's "
                f"{self.classes[name]} classes.",
            )
        require(
            set(first) <= set(own), f"words[{name!r}] must take {name!r}, since it is the answer."
        )
        parents = tuple(dict.fromkeys((*first, *own)))
        shape = [self.classes[parent] for parent in parents]
        require(
            math.prod(shape) <= MOST_WORDS,
            f"{name!r} depends on {math.prod(shape):,} combinations of classes; the most is {MOST_WORDS:,}.",
        )
        places, index = dict[str, int](), []
        for classes in itertools.product(*map(range, shape)):
            values = dict(zip(parents, classes, strict=True))
            try:
                word = (
                    given(**values)
                    if callable(given)
                    else given[classes[0]]
                    if given
                    else f"{space}{classes[0]}"
                )
            except Exception as error:  # the user's function may raise anything
                raise InputError(
                    f"words[{name!r}] failed on {values}: {type(error).__name__}: {error}. It must "
                    "give a word for every combination of its nodes' classes."
                ) from error
            require(
                isinstance(word, str), f"words[{name!r}] gave {word!r} for {values}, not a text."
            )
            index.append(places.setdefault(word, len(places)))
        return Table(parents, list(places), torch.tensor(index).view(shape))


def _cut(text: str) -> list[str]:
    """Fixed text and slots' names in turn. A doubled brace stands for a brace."""
    pieces, end = [""], 0
    for match in SLOT.finditer(text):
        pieces[-1] += text[end : match.start()] + (match[0][0] if match[1] is None else "")
        pieces += [] if match[1] is None else [match[1], ""]
        end = match.end()
    pieces[-1] += text[end:]
    return pieces
