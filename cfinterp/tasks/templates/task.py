"""A template's task: its prompts, pairs and swaps, and its training recipe."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from cfinterp.causal import Graph
from cfinterp.causal.graph import Values
from cfinterp.devices import seeded
from cfinterp.errors import InputError, require, require_choice
from cfinterp.stats import Estimate
from cfinterp.tasks.base import Predictor, Task
from cfinterp.tasks.batch import HELD_OUT_LATENT, Batch
from cfinterp.tasks.pairs import Pairs
from cfinterp.tasks.scoring import mean_over_reads
from cfinterp.tasks.spec import Spec
from cfinterp.tasks.templates.readers import ModelVocabulary, OwnVocabulary
from cfinterp.tasks.templates.template import ALL, Template

MOST_DRAWS = 2000


@dataclass(frozen=True)
class TemplateTask(Task):
    """The kind of task that `from_template` makes.

    A model that is trained from scratch never sees a fifth of the different prompts. `sample` draws
    from that fifth, and pairs and swaps draw from all.
    """

    template: ClassVar[Template]
    own_algorithms: ClassVar[dict[str, Graph]] = {}
    first_token: ClassVar[bool] = False
    """Score an answer of several tokens by its first."""

    @cached_property
    def vocabulary(self) -> OwnVocabulary | ModelVocabulary:
        """What turns the prompts into tokens."""
        return OwnVocabulary(self.template)

    def for_model(self, model: Any) -> "TemplateTask":
        """Return the task in a pretrained model's tokens. A model without a tokenizer gets this one."""
        if getattr(model, "tokenizer", None) is None:
            return self
        read = copy.copy(self)
        vars(read)["vocabulary"] = ModelVocabulary(self.template, model, self.first_token)
        return read

    @property
    def spec(self) -> Spec:
        words = self.vocabulary
        meaning = words.meaning if isinstance(words, OwnVocabulary) else ""
        return Spec(words.n_ctx, words.n_tokens, words.d_output, meaning=meaning)

    def fingerprint(self) -> str:
        return self.template.fingerprint

    def training_options(self) -> dict[str, Any]:
        return {"n_layers": 3, "steps": 2000, "batch_size": 256, "muon_lr": 0.02}

    def generate(self, size: int, generator: torch.Generator, n: int | None = None) -> Batch:
        return self._prompts(self._draw(size, generator, self._in_split(held_out=True)))

    def training_batch(self, size: int, generator: torch.Generator, progress: float) -> Batch:
        return self._prompts(self._draw(size, generator, self._in_split(held_out=False)))

    def draw_base(self, size: int, generator: torch.Generator, n: int) -> Batch:
        return self._prompts(self._draw(size, generator))

    def draw_source(
        self, base: Batch, generator: torch.Generator, n: int, hold: tuple[str, ...]
    ) -> Batch:
        """A free source is held out if its base is, so that a search can score on unseen prompts."""
        template, side = self.template, self.template.is_held_out(base.latents)

        def same_side(nodes: Values, rows: Tensor) -> Tensor:
            return template.is_held_out(nodes) == side[rows]

        accept = same_side if template.holds_out and not hold else None
        return self._prompts(self._draw(len(base), generator, accept, self._roots(base, *hold)))

    @property
    def sources(self) -> dict[str, tuple[str, ...]]:
        """If the answers' words depend on other nodes, a source must keep those to offer the same."""
        context = self.template.answers.parents[1:]
        return {"same_words": context} if context else {"independent": ()}

    def make_pairs(self, size: int, variable: str, seed: int, n: int) -> Pairs:
        """The source draws again just the roots that lead to the variable, until it differs."""
        generator = seeded("pairs", seed, device=self.device)
        base, graph = self.draw_base(size, generator, n), self.template.graph
        moved = {variable, *graph.ancestors(variable)}
        kept = self._roots(base, *(name for name in graph.roots if name not in moved))
        own = base.latents[variable]
        source = self._prompts(
            self._draw(size, generator, lambda x, rows: x[variable] != own[rows], kept)
        )
        length = max(base.length, source.length)
        return Pairs.of(variable, *(self._prompts(each.latents, length) for each in (base, source)))

    def vary(self, batch: Batch, /, **latents: Any) -> Batch:
        roots = self._roots(batch, *self.template.graph.roots)
        for name, value in latents.items():
            require_choice("root to vary", name, roots)
            roots[name] = torch.as_tensor(value, device=batch.inputs.device).expand(len(batch))
        return self._prompts(self.template.run(roots))

    @property
    def algorithms(self) -> dict[str, Graph]:
        """Those that were given, or else `graph`, which takes the graph's own steps."""
        return dict(self.own_algorithms) or {"graph": self.template.steps}

    @property
    def quantities(self) -> Graph | None:
        """With two answers every node is a quantity. With more, the algorithms' variables are used."""
        template = self.template
        if template.classes[template.answer] > 2:
            return None
        steps = [*template.steps.variables, *template.graph.nodes]
        names = [name for name in dict.fromkeys(steps) if name != template.answer] + [
            template.answer
        ]
        return Graph(**{name: template.reader(name) for name in names})

    @property
    def shown_latents(self) -> set[str]:
        return self.template.shown

    def answer_of(
        self, algorithm: Graph, batch: Batch, do: Mapping[str, Tensor] | None = None
    ) -> Int[Tensor, " batch"]:
        """An algorithm gives the answer's class, which is turned into this model's token."""
        answer, choices = super().answer_of(algorithm, batch, do), self._choices(batch.latents)
        require(
            ((answer == answer.long()) & (answer >= 0) & (answer < choices.shape[1])).all(),
            f"The algorithm's last node, {algorithm.answer!r}, must be a class of "
            f"{self.template.answer!r}, from 0 to {choices.shape[1] - 1}.",
        )
        return choices.gather(1, answer.long()[:, None])[:, 0]

    def evaluate(
        self, predictor: Predictor, size: int = 1024, seed: int = 0, n: int | None = None
    ) -> dict[str, Estimate]:
        """`accuracy` is among the candidate answers, and `chance` that of the commonest class."""
        batch = self.sample(size, seed, n)
        outputs, classes = predictor(batch), batch.latents[self.template.answer]
        logits = outputs.gather(1, self._choices(batch.latents).to(outputs.device)).to(
            classes.device
        )
        commonest = classes.cpu().mode().values.item()
        return super().evaluate(lambda _: outputs, size, seed, n) | {
            "accuracy": mean_over_reads(logits.argmax(1) == classes, batch),
            "chance": mean_over_reads(classes == commonest, batch),
        }

    def _in_split(self, held_out: bool) -> Callable[[Values, Tensor], Tensor] | None:
        template = self.template
        if not isinstance(self.vocabulary, OwnVocabulary) or not template.holds_out:
            return None
        return lambda nodes, _: template.is_held_out(nodes) == held_out

    def _roots(self, batch: Batch, *names: str) -> Values:
        """The roots that decide these nodes."""
        graph = self.template.graph
        wanted = {*names, *graph.ancestors(*names)}
        return {name: batch.latents[name] for name in graph.roots if name in wanted}

    def _draw(
        self,
        size: int,
        generator: torch.Generator,
        accept: Callable[[Values, Tensor], Bool[Tensor, " batch"]] | None = None,
        kept: Values | None = None,
    ) -> Values:
        """Every node's classes. A prompt is drawn again until `accept(nodes, rows)` holds."""
        rows, nodes = torch.arange(size, device=generator.device), dict[str, Tensor]()
        for _ in range(MOST_DRAWS):
            roots = self.template.draw(len(rows), generator)
            drawn = self.template.run(roots | {name: v[rows] for name, v in (kept or {}).items()})
            nodes = (
                {name: nodes[name].index_put((rows,), v) for name, v in drawn.items()}
                if nodes
                else drawn
            )
            if accept is None or not len(rows := rows[~accept(drawn, rows)]):
                return nodes
        raise InputError(
            f"{MOST_DRAWS} draws gave no prompt of the kind wanted. A node that is to be changed "
            "must take other classes often enough."
        )

    def _choices(self, nodes: Values) -> Int[Tensor, "batch class"]:
        """The output that stands for each class of the answer."""
        like, context = nodes[self.template.answer], self.template.answers.parents[1:]
        table = self.vocabulary.answers.to(like.device).movedim(0, -1)
        return table[tuple(nodes[name] for name in context)].expand(len(like), -1)

    def _prompts(self, latents: Values, length: int = 0) -> Batch:
        template, nodes = self.template, {name: latents[name] for name in self.template.graph.nodes}
        classes, tokens = nodes[template.answer], self.vocabulary.encode(template.written(nodes))
        lengths = classes.new_tensor([len(each.ids) for each in tokens])
        length = max(length, int(lengths.max()))
        mask = torch.arange(length, device=classes.device) < lengths[:, None]
        ends, choices = (
            classes.new_tensor([each.ends[1::2] for each in tokens]),
            self._choices(nodes),
        )
        two, own = choices.shape[1] == 2, isinstance(self.vocabulary, OwnVocabulary)
        marks = (
            {HELD_OUT_LATENT: template.is_held_out(nodes)[:, None]} if template.holds_out else {}
        )
        return Batch(
            inputs=classes.new_tensor(
                [each.ids + [0] * (length - len(each.ids)) for each in tokens]
            ),
            read_at=lengths - 1,
            targets=choices.gather(1, classes[:, None])[:, 0],
            wrong_targets=choices.gather(1, 1 - classes[:, None])[:, 0] if two else None,
            candidates=None if own else choices,
            latents=nodes | {ALL: torch.stack(list(nodes.values()), 1)} | marks,
            positions=dict(zip(template.positions, ends.T, strict=True)) | {"query": lengths - 1},
            mask=None if mask.all() else mask,
            describe=self._labels,
        )

    def _labels(self, batch: Batch) -> list[list[str]]:
        rows = zip(batch.inputs.tolist(), batch.real_tokens.tolist(), strict=True)
        return [
            [self.vocabulary.name(i) * real for i, real in zip(*row, strict=True)] for row in rows
        ]
