"""Two algorithms that find where a program leaves the robot: step by step, and in parallel."""

import torch
from jaxtyping import Int
from torch import Tensor

from cfinterp.causal import Graph
from cfinterp.tasks.batch import take
from cfinterp.tasks.gridworld import world


def simulation(dynamics: tuple[str, ...], side: int) -> Graph:
    """Find the pose after action number `step`, then run the rest of the program from it."""

    def final_pose(
        pose: Int[Tensor, " batch"],
        grids: Int[Tensor, "batch pair state cells"],
        program: Int[Tensor, "batch steps"],
        step: Int[Tensor, " batch"],
    ) -> Int[Tensor, " batch"]:
        done = torch.arange(program.shape[1], device=step.device) <= step[:, None]
        state = world.read(grids[:, 0, 0])._replace(cell=pose // 4, heading=pose % 4)
        states = world.run(state, program.masked_fill(done, world.STOP), dynamics, side)
        return 4 * states.cell[:, -1] + states.heading[:, -1]

    return Graph(
        step_heading=lambda heading, step: take(heading, step),
        step_cell=lambda cell, step: take(cell, step),
        pose=lambda step_cell, step_heading: 4 * step_cell + step_heading,
        answer=final_pose,
    )


def parallel(dynamics: tuple[str, ...], side: int) -> Graph:
    """Each action's token finds its own heading from the turns, and the moves are combined last.

    A move is the heading in which an action tries to go, or 4 if the action is not a move.
    """

    def moves(heading: Tensor, program: Tensor) -> Int[Tensor, "batch steps"]:
        return heading.where(world.effects_of(program, dynamics) == world.MOVE, 4)

    def final_pose(
        step_move: Int[Tensor, " batch"],
        final_heading: Int[Tensor, " batch"],
        grids: Int[Tensor, "batch pair state cells"],
        heading: Int[Tensor, "batch steps"],
        program: Int[Tensor, "batch steps"],
        step: Int[Tensor, " batch"],
    ) -> Int[Tensor, " batch"]:
        state = world.read(grids[:, 0, 0])
        for move in moves(heading, program).scatter(1, step[:, None], step_move[:, None]).unbind(1):
            state = state._replace(cell=world.ahead(state._replace(heading=move), side))
        return 4 * state.cell + final_heading

    return Graph(
        step_move=lambda heading, program, step: take(moves(heading, program), step),
        final_heading=lambda heading: heading[:, -1],
        answer=final_pose,
    )
