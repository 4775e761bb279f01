"""The algorithm that tracks the robot through its program."""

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
