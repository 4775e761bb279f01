"""The grid world as a task, in two orders of the same causal model."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Int
from torch import Tensor

from cfinterp.causal import Graph
from cfinterp.devices import seeded
from cfinterp.errors import require, require_choice
from cfinterp.options import at_least
from cfinterp.stats import Estimate, estimate, mean_interval
from cfinterp.tasks import draws
from cfinterp.tasks.base import Pairs, Predictor, Spec, Task
from cfinterp.tasks.batch import Batch, Relation, take
from cfinterp.tasks.gridworld import world
from cfinterp.tasks.gridworld.algorithms import parallel, simulation
from cfinterp.tasks.gridworld.world import ACTIONS, BASELINES, STOP, SYMBOLS, State
from cfinterp.tasks.registry import register

TOKENS = (*SYMBOLS, *ACTIONS, "stop", "go")
FIRST_ACTION, GO = len(SYMBOLS), len(TOKENS) - 1
LABELS = ("heading", "cell", "displacement", "facing_rock")
"""The latents that describe the first pair's state after each action."""


@register
@dataclass(frozen=True)
class GridWorld(Task):
    """A robot runs a short program on a grid of rocks and markers.

    The start and the program cause every later state, and a prompt shows none but the first and the
    last. The fields are the options.
    """

    name = "gridworld"
    variables = ("program", "start")
    holdable = ("start", "program")

    order: Literal["forward", "synthesis"] = "forward"
    """forward: start and program, then the final pose. synthesis: start and end, then the program."""
    side: int = 6
    """Cells along each side, inside the solid border."""
    n_pairs: int = 1
    """Input-output pairs shown for one program, in the synthesis order."""
    n_min: int = 6
    """The fewest actions in a training program."""
    n_max: int = 10
    """The most actions in a training program."""
    n_probe: int = 15
    """The actions in a probe program, and the most that the context holds."""
    action_weights: tuple[float, ...] = (1.0, 1.0, 1.0, 1.0, 1.0)
    """Relative frequencies of move, turn_right, turn_left, put_marker and pick_marker."""
    dynamics: tuple[str, ...] = ACTIONS
    """The effect of each of those actions, named by the action that usually has it."""
    programs: int = 6
    """Programs packed after each training grid, in the forward order."""
    curriculum: bool = False
    """Start on programs that are mostly pick_marker, and reach the usual weights by 70% of training."""

    def __post_init__(self) -> None:
        super().__post_init__()
        at_least(self, 2, "side")
        at_least(self, 1, "n_pairs", "n_min", "programs")
        at_least(self, self.n_min, "n_max")
        at_least(self, self.n_max, "n_probe")
        require(
            self.order == "synthesis" or self.n_pairs == 1,
            "The forward order shows one start state; set n_pairs to 1 or order to synthesis.",
        )
        weights = self.action_weights
        require(
            len(weights) == 5 and all(0 <= w < torch.inf for w in weights) and sum(weights) > 0,
            f"action_weights needs a weight of 0 or more for each of {', '.join(ACTIONS)}.",
        )
        _check_dynamics(self.dynamics)

    @property
    def spec(self) -> Spec:
        forward = self.order == "forward"
        return Spec(
            n_ctx=self._prefix + self.n_probe,
            n_tokens=len(TOKENS),
            d_output=4 * self.side**2 if forward else STOP + 1,
            n_segments=2 * self.side + self._grids + 1,
        )

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(range(self.n_min, self.n_max + 1))

    def generate(self, size: int, generator: torch.Generator, n: int | None = None) -> Batch:
        lengths = draws.integers(generator, size, low=n or self.n_min, high=n or self.n_max)
        return self._random(generator, lengths, n or self.n_max, show_end=True)

    def probe_programs(self, size: int, seed: int = 0) -> Batch:
        """Draw programs to probe on. Each shows its start in place of its end, which reveals nothing.

        Args:
            size: The number of programs.
            seed: Seeds them.

        Returns:
            Prompts of `n_probe` actions each.
        """
        self.check_request(size, None)
        lengths = torch.full((size,), self.n_probe, device=self.device)
        generator = seeded("probe programs", seed, device=self.device)
        return self._random(generator, lengths, self.n_probe, show_end=False)

    def written(self, batch: Batch, prompt: int = 0) -> tuple[list[list[str]], list[str]]:
        """Write one prompt as text, for `plots.program_view`.

        Args:
            batch: Prompts of this task.
            prompt: Which of them.

        Returns:
            The cells of its first grid at the start and after each action, and the actions' names.
        """
        n = int(batch.latents["n"][prompt])
        grids, program = (
            batch.latents["grids"][prompt, 0, : n + 1],
            batch.latents["program"][prompt, :n],
        )
        return [[SYMBOLS[cell] for cell in grid] for grid in grids.tolist()], [
            ACTIONS[a] for a in program
        ]

    def relabel(self, batch: Batch, dynamics: str | tuple[str, ...]) -> dict[str, Tensor]:
        """Compute the states that the same prompts would have, had the actions had other effects.

        Args:
            batch: Prompts of this task.
            dynamics: The name of a baseline, such as "cycle", or the effect of each action.

        Returns:
            The latents `heading`, `cell`, `displacement`, `facing_rock`, `grids` and `markers`.
        """
        if isinstance(dynamics, str):
            require_choice("baseline", dynamics, BASELINES)
            dynamics = BASELINES[dynamics]
        _check_dynamics(dynamics)
        start = world.read(batch.latents["grids"][:, :, 0])
        return self._latents(self._run(start, batch.latents["program"], dynamics))

    def make_pairs(self, size: int, variable: str, seed: int, n: int) -> Pairs:
        """The source runs another program from the same start, or the same from another."""
        require(
            self.order == "forward", "A synthesis prompt shows its own answer, so it has no pairs."
        )
        base = self.sample(size, seed, n)
        other = self.generate(size, seeded("pairs", seed, device=self.device), n)
        start, program = (base, other) if variable == "program" else (other, base)
        state = world.read(start.latents["grids"][:, :, 0])
        return Pairs.of(variable, base, self._ask(state, program.latents["program"], show_end=True))

    @property
    def algorithms(self) -> dict[str, Graph]:
        """`simulate` and `parallel`. In the synthesis order many programs are right, so none fits."""
        if self.order != "forward":
            return {}
        rules = self.dynamics, self.side
        return {"simulate": simulation(*rules), "parallel": parallel(*rules)}

    def answer_parts(self, answers: Int[Tensor, "..."]) -> dict[str, Tensor]:
        return {"cell": answers // 4, "heading": answers % 4} if self.order == "forward" else {}

    @property
    def sources(self) -> dict[str, tuple[str, ...]]:
        return {"same_start": ("start",), "independent": ()}

    def draw_base(self, size: int, generator: torch.Generator, n: int) -> Batch:
        """Each prompt is about the state after one action, which is not its last."""
        require(n > 1, "A program of one action has no state on the way to its end; raise n.")
        step = draws.integers(generator, size, low=0, high=n - 2)
        return self._at_step(self.generate(size, generator, n), step)

    def draw_source(
        self, base: Batch, generator: torch.Generator, n: int, hold: tuple[str, ...]
    ) -> Batch:
        other = self.generate(len(base), generator, n)
        start, program = (base if name in hold else other for name in self.holdable)
        state = world.read(start.latents["grids"][:, :, 0])
        source = self._ask(state, program.latents["program"], show_end=True)
        return self._at_step(source, base.latents["step"])

    @property
    def training_length(self) -> int:
        return self._prefix + (self.programs if self.order == "forward" else 1) * self.n_max

    def training_batch(self, size: int, generator: torch.Generator, progress: float) -> Batch:
        """In the forward order, several programs after one grid, read at every allowed length."""
        if self.curriculum and progress < 0.7:
            *others, pick = self.action_weights
            easier = (*others, pick * 12 ** (1 - progress / 0.7))
            return replace(self, action_weights=easier).training_batch(size, generator, 1.0)
        if self.order == "synthesis":
            return self.generate(size, generator)
        grid = world.write(world.random_states(generator, self.side, size))
        program = self._actions(generator, size, self.programs, self.n_max)
        start = world.read(grid[:, None].expand(-1, self.programs, -1))
        states = world.run(start, program, self.dynamics, self.side)
        tokens = torch.cat([grid, FIRST_ACTION + program.flatten(1)], 1)
        place = torch.arange(tokens.shape[1], device=grid.device)
        owner = ((place - self._prefix) // self.n_max).clamp_min(-1)
        visible = (place <= place[:, None]) & ((owner < 0) | (owner == owner[:, None]))
        read_at = place[self._prefix :].view(self.programs, -1)[:, self.n_min - 1 :]
        return Batch(
            inputs=tokens,
            position_ids=(place - self.n_max * owner.clamp_min(0)).expand(size, -1),
            segment_ids=self._segments(tokens),
            visible=visible.expand(size, -1, -1),
            packing=(self._prefix, self.n_max),
            read_at=read_at.expand(size, -1, -1),
            targets=(4 * states.cell + states.heading)[..., self.n_min :],
        )

    def write_programs(self, predictor: Predictor, batch: Batch) -> Int[Tensor, "batch steps"]:
        """Decode a program greedily for each prompt of the synthesis order.

        Args:
            predictor: Maps a batch to the outputs at its `read_at`.
            batch: Prompts whose starts and ends are used.

        Returns:
            The actions, [batch, n_max], padded with 5.
        """
        require(self.order == "synthesis", "Only a model of the synthesis order writes programs.")
        tokens = batch.inputs[:, : self._prefix]
        stopped = torch.zeros_like(tokens[:, 0], dtype=torch.bool)
        for _ in range(self.n_max):
            last = torch.full_like(tokens[:, 0], tokens.shape[1] - 1)
            logits = predictor(
                Batch(inputs=tokens, segment_ids=self._segments(tokens), read_at=last)
            )
            action = logits.argmax(-1).to(tokens.device).masked_fill(stopped, STOP)
            stopped = action == STOP
            tokens = torch.cat([tokens, FIRST_ACTION + action[:, None]], 1)
        return tokens[:, self._prefix :] - FIRST_ACTION

    def solves(self, batch: Batch, program: Int[Tensor, "batch steps"]) -> Bool[Tensor, " batch"]:
        """Check programs by running them.

        Args:
            batch: Prompts of this task.
            program: A program for each, [batch, steps], padded with 5.

        Returns:
            Whether each program turns every start of its prompt into the end that is shown.
        """
        grids = batch.latents["grids"]
        states = self._run(world.read(grids[:, :, 0]), program, self.dynamics)
        return (world.write(states)[:, :, -1] == grids[:, :, -1]).flatten(1).all(1)

    def evaluate(
        self, predictor: Predictor, size: int = 1024, seed: int = 0, n: int | None = None
    ) -> dict[str, Estimate]:
        """In the synthesis order, adds the share of `correct` programs and of random ones."""
        figures = super().evaluate(predictor, size, seed, n)
        if self.order == "forward":
            return figures
        batch = self.sample(size, seed, n)
        programs = {
            "correct": self.write_programs(predictor, batch),
            "random_correct": batch.latents["program"].roll(1, 0),
        }
        shares = {k: estimate(mean_interval(self.solves(batch, p))) for k, p in programs.items()}
        return shares | figures

    def references(self, batch: Batch) -> dict[str, Tensor]:
        """Forward: logits of the `exact` pose and a `uniform` guess. Synthesis: `grid_blind`."""
        if self.order == "forward":
            pose = 4 * batch.latents["cell"] + batch.latents["heading"]
            exact = 100.0 * F.one_hot(take(pose, batch.read_at - self._prefix), self.spec.d_output)
            return {"exact": exact, "uniform": torch.zeros_like(exact)}
        written = (batch.read_at - self._prefix + 1)[..., None]
        stop = (written >= self.n_min) / (self.n_max + 1 - written).clamp_min(1)
        weights = stop.new_tensor(self.action_weights)
        odds = torch.cat([(1 - stop) * weights / weights.sum(), stop], -1)
        return {"grid_blind": odds.clamp_min(1e-12).log()}

    def probe_targets(self, batch: Batch) -> dict[str, dict[str, Tensor]]:
        return {"actions": {name: batch.latents[name] for name in LABELS}}

    def roles(self, batch: Batch) -> tuple[list[str], Int[Tensor, "batch pos"]]:
        starts = [0, world.ROCK, world.ROBOT, world.ONE_MARKER]
        starts += [FIRST_ACTION + i for i in (world.MOVE, world.RIGHT, world.PUT, STOP)]
        names = ["empty", "rock", "robot", "markers", "move", "turn", "marker action", "go"]
        edges = batch.inputs.new_tensor(starts)
        return names, torch.bucketize(batch.inputs.contiguous(), edges, right=True) - 1

    @property
    def _grids(self) -> int:
        return 1 if self.order == "forward" else 2 * self.n_pairs

    @property
    def _prefix(self) -> int:
        """The tokens before the first action."""
        return self._grids * self.side**2 + (self.order == "synthesis")

    def _at_step(self, batch: Batch, step: Int[Tensor, " batch"]) -> Batch:
        return batch.replace(
            latents=batch.latents | {"step": step},
            positions=batch.positions | {"step": self._prefix + step},
            relations=(),
        )

    def _segments(self, tokens: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch pos 3"]:
        """A vector each for a cell's row, its column and its grid; one more for other tokens."""
        place, side = torch.arange(tokens.shape[1], device=tokens.device), self.side
        grid = place // side**2
        ids = torch.stack([place // side % side, side + place % side, 2 * side + grid], -1)
        ids = ids.masked_fill(grid[:, None] >= self._grids, 2 * side + self._grids)
        return ids.expand(len(tokens), -1, -1)

    def _actions(self, generator: torch.Generator, *shape: int) -> Int[Tensor, "..."]:
        draw = draws.uniform(generator, *shape, high=sum(self.action_weights))
        return torch.stack([draw >= sum(self.action_weights[:i]) for i in range(1, 5)]).sum(0)

    def _run(
        self, start: State, program: Int[Tensor, "batch steps"], dynamics: tuple[str, ...]
    ) -> State:
        return world.run(start, program[:, None].expand(-1, self.n_pairs, -1), dynamics, self.side)

    def _latents(self, states: State) -> dict[str, Tensor]:
        first = State(*(part[:, 0] for part in states))
        # Counted on a board of side 2 * side - 1, whose centre is the start.
        wide = first.cell // self.side * (2 * self.side - 1) + first.cell % self.side
        labels = (
            first.heading,
            first.cell,
            wide - wide[:, :1] + 2 * self.side * (self.side - 1),
            (world.ahead(first, self.side) == first.cell).long(),
        )
        after_actions = {name: label[:, 1:] for name, label in zip(LABELS, labels, strict=True)}
        return after_actions | {"grids": world.write(states), "markers": states.markers}

    def _random(
        self, generator: torch.Generator, n: Int[Tensor, " batch"], longest: int, show_end: bool
    ) -> Batch:
        start = world.random_states(generator, self.side, len(n), self.n_pairs)
        over = torch.arange(longest, device=n.device) >= n[:, None]
        program = self._actions(generator, len(n), longest).masked_fill(over, STOP)
        return self._ask(start, program, show_end)

    def _ask(self, start: State, program: Int[Tensor, "batch steps"], show_end: bool) -> Batch:
        acting = program != STOP
        size, n = len(program), acting.sum(1)
        step = torch.arange(program.shape[1] + 1, device=n.device)
        latents = self._latents(self._run(start, program, self.dynamics))
        grids = latents["grids"]
        if self.order == "forward":
            prefix, read_at, weights = grids[:, 0, 0], self._prefix + n - 1, None
            targets = take(4 * latents["cell"] + latents["heading"], n - 1)
        else:
            shown = torch.stack([grids[:, :, 0], grids[:, :, -1 if show_end else 0]], 2)
            prefix = F.pad(shown.flatten(1), (0, 1), value=GO)
            read_at = (self._prefix - 1 + step).expand(size, -1)
            targets, weights = F.pad(program, (0, 1), value=STOP), (step <= n[:, None]).float()
        tokens = torch.cat([prefix, FIRST_ACTION + program], 1)
        return Batch(
            inputs=tokens,
            segment_ids=self._segments(tokens),
            mask=tokens != FIRST_ACTION + STOP,
            read_at=read_at,
            targets=targets,
            weights=weights,
            latents=latents | {"program": program, "n": n},
            positions={
                "robot": start.cell[:, 0],
                "actions": torch.where(acting, self._prefix + step[:-1], -1),
                "query": self._prefix + n - 1,
            },
            relations=(Relation("robot", "actions", "robot"),),
            describe=_labels,
        )


def _check_dynamics(dynamics: tuple[str, ...]) -> None:
    require(len(dynamics) == 5, f"dynamics needs an effect for each of {', '.join(ACTIONS)}.")
    for effect in dynamics:
        require_choice("effect", effect, ACTIONS)


def _labels(batch: Batch) -> list[list[str]]:
    return [[TOKENS[token] for token in row] for row in batch.inputs.tolist()]
