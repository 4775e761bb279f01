"""The grid world's states and dynamics, for many worlds at once. Cells count in row order."""

from typing import NamedTuple

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from cfinterp.tasks import draws

ACTIONS = ("move", "turn_right", "turn_left", "put_marker", "pick_marker")
MOVE, RIGHT, LEFT, PUT, PICK, STOP = range(6)
"""Actions and their effects. STOP pads a program and does nothing."""

BASELINES = {
    "cycle": ("turn_right", "turn_left", "move", "put_marker", "pick_marker"),
    "swap_move_left": ("turn_left", "turn_right", "move", "put_marker", "pick_marker"),
    "swap_turns": ("move", "turn_left", "turn_right", "put_marker", "pick_marker"),
    "markers_turn": ("turn_right", "turn_left", "move", "turn_right", "turn_left"),
}
"""Other dynamics: the effect of each of `ACTIONS`. The last is not a permutation."""

MAX_MARKERS = 9
SYMBOLS = (".", "#", "↑", "→", "↓", "←", *map(str, range(1, MAX_MARKERS + 1)))
ROCK, ROBOT, ONE_MARKER = 1, 2, 6
"""Indices into `SYMBOLS`. Heading h, clockwise from north, is ROBOT + h."""


class State(NamedTuple):
    """Worlds with any leading axes."""

    rocks: Bool[Tensor, "*worlds cells"]
    markers: Int[Tensor, "*worlds cells"]
    cell: Int[Tensor, "*worlds"]
    heading: Int[Tensor, "*worlds"]


def random_states(generator: torch.Generator, side: int, *shape: int) -> State:
    """A cell is a rock one time in ten, else has a marker one time in ten; the robot's is clear."""
    cell = draws.integers(generator, *shape, low=0, high=side**2 - 1)
    free = torch.arange(side**2, device=cell.device) != cell[..., None]
    rocks, marked = (draws.uniform(generator, 2, *shape, side**2) < 0.1) & free
    heading = draws.integers(generator, *shape, low=0, high=3)
    return State(rocks, (marked & ~rocks).long(), cell, heading)


def ahead(state: State, side: int) -> Int[Tensor, "..."]:
    """The cell that a move would reach: the robot's own if a rock or the border is in the way."""
    down = (state.heading == 2).long() - (state.heading == 0).long()
    across = (state.heading == 1).long() - (state.heading == 3).long()
    row = (state.cell // side + down).clamp(0, side - 1)
    target = row * side + (state.cell % side + across).clamp(0, side - 1)
    return torch.where(state.rocks.gather(-1, target[..., None])[..., 0], state.cell, target)


def effects_of(program: Int[Tensor, "..."], dynamics: tuple[str, ...]) -> Int[Tensor, "..."]:
    """What each action does under these dynamics."""
    effects = torch.full_like(program, STOP)
    for action, effect in enumerate(dynamics):
        effects = effects.masked_fill(program == action, ACTIONS.index(effect))
    return effects


def run(
    start: State, program: Int[Tensor, "*worlds steps"], dynamics: tuple[str, ...], side: int
) -> State:
    """Every state from the start on, along a new axis of steps + 1 after the worlds' axes."""
    effects = effects_of(program, dynamics)
    turns = (effects == RIGHT).long() - (effects == LEFT).long()
    drops = (effects == PUT).long() - (effects == PICK).long()
    states = [start]
    for step in range(program.shape[-1]):
        rocks, markers, cell, heading = state = states[-1]
        markers = markers.scatter_add(-1, cell[..., None], drops[..., step, None])
        states.append(
            State(
                rocks,
                markers.clamp(0, MAX_MARKERS),
                torch.where(effects[..., step] == MOVE, ahead(state, side), cell),
                (heading + turns[..., step]) % 4,
            )
        )
    return State(*(torch.stack(part, start.cell.ndim) for part in zip(*states, strict=True)))


def write(state: State) -> Int[Tensor, "... cells"]:
    """One index into `SYMBOLS` a cell. The robot hides the markers under it."""
    symbols = torch.where(state.markers > 0, ONE_MARKER - 1 + state.markers, ROCK * state.rocks)
    return symbols.scatter(-1, state.cell[..., None], ROBOT + state.heading[..., None])


def read(symbols: Int[Tensor, "... cells"]) -> State:
    """The inverse of `write` for start states, which have no marker under the robot."""
    robot = (symbols >= ROBOT) & (symbols < ONE_MARKER)
    markers = (symbols - ONE_MARKER + 1).clamp_min(0)
    return State(
        symbols == ROCK, markers, robot.long().argmax(-1), ((symbols - ROBOT) * robot).sum(-1)
    )
