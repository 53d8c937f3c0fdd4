"""What a process can tell from its environment variables: who started it, beside which others, and with what cores.

Lightning's own reading of SLURM's variables takes the job's nodes and tasks for those of the `srun` step, demands
`--ntasks-per-node`, and overlooks every step of a job that is named `bash` or `interactive`.
"""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

Environment = Mapping[str, str]

_FIRST_PORT, _PORT_COUNT, _PORTS_BETWEEN_STEPS = 15_000, 15_000, 1009  # all below those that Linux hands out


@dataclass(frozen=True)
class Place:
    """A place is a process's position in its job, and among the `local_count` processes that share its node."""

    launcher: Literal["nobody", "rcnn", "torchrun", "srun"] = "nobody"
    rank: int = 0
    count: int = 1
    node: int = 0
    nodes: int = 1
    local_rank: int = 0
    local_count: int = 1


def launched_place(environment: Environment, *, is_typed_in_shell: bool) -> Place:
    """Return where a launcher has put this process.

    `srun --ntasks=4 --pty bash` gives a shell the variables of a task, but what is typed there runs only once.
    """

    def numbers(*names: str) -> list[int]:
        return [int(environment[name]) for name in names]

    if "TORCHELASTIC_RUN_ID" in environment:
        names = "RANK", "WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
        return Place("torchrun", *numbers(*names))
    if int(environment.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and not is_typed_in_shell:
        rank, count, node, local_rank = numbers("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_NODEID", "SLURM_LOCALID")
        tasks = _expand_counts(environment["SLURM_STEP_TASKS_PER_NODE"])
        return Place("srun", rank, count, node, len(tasks), local_rank, tasks[node])
    if "LOCAL_RANK" in environment and int(environment.get("WORLD_SIZE", 1)) > 1:
        rank, count = numbers("LOCAL_RANK", "WORLD_SIZE")
        return Place("rcnn", rank, count, local_rank=rank, local_count=count)
    return Place()


def _expand_counts(text: str) -> list[int]:
    """SLURM writes [4, 4, 3] as "4(x2),3"."""
    return [int(count) for count, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", text) for _ in range(int(times or 1))]


def meeting_point(environment: Environment, place: Place) -> dict[str, str]:
    """Return the `MASTER_ADDR` and `MASTER_PORT` at which rank 0 listens. Only srun leaves them for us to choose."""
    chosen = {}
    if place.launcher == "srun":
        # The first of "gpu[07-09,12],big3" is gpu07.
        first_node = re.sub(r"\[(\w+).*?\]", r"\1", environment["SLURM_STEP_NODELIST"]).split(",")[0]
        # A node may run several jobs at once, and several steps of one job.
        offset = int(environment["SLURM_JOB_ID"]) + _PORTS_BETWEEN_STEPS * int(environment["SLURM_STEP_ID"])
        chosen["MASTER_ADDR"] = first_node if place.nodes > 1 else "127.0.0.1"
        chosen["MASTER_PORT"] = str(_FIRST_PORT + offset % _PORT_COUNT)
    return chosen | {name: environment[name] for name in ("MASTER_ADDR", "MASTER_PORT") if name in environment}


def share_of_cores(
    environment: Environment, place: Place, own: Collection[int], everyones: Sequence[Collection[int]]
) -> int:
    """Count the cores that a rank may keep busy, from those that it and each rank of its machine can run on.

    A core counts as half for each of two ranks that can run on it. SLURM's allowance holds even where it binds nothing.
    """
    users = Counter(core for cores in everyones for core in cores)
    share = int(sum(Fraction(1, users[core]) for core in own))
    if place.launcher == "srun" and "SLURM_CPUS_PER_TASK" in environment:
        share = min(share, int(environment["SLURM_CPUS_PER_TASK"]))
    elif "SLURM_CPUS_ON_NODE" in environment:
        share = min(share, int(environment["SLURM_CPUS_ON_NODE"]) // place.local_count)
    return max(share, 1)


def has_chosen_threads(environment: Environment, place: Place) -> bool:
    """Say whether the user has set torch's threads. `OMP_NUM_THREADS=1` is what torchrun sets when they have not."""
    threads = environment.get("OMP_NUM_THREADS")
    is_torchruns = place.launcher == "torchrun" and place.local_count > 1 and threads == "1"
    return "MKL_NUM_THREADS" in environment or (threads is not None and not is_torchruns)
