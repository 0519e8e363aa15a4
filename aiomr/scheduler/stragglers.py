"""Ask a job's policy what to do about its slow tasks, and do what the caps and the free workers allow."""

from __future__ import annotations

from typing import TYPE_CHECKING

from aiomr.scheduler import speculation
from aiomr.scheduler.events import ProposeSplit
from aiomr.scheduler.fleet import Node
from aiomr.scheduler.policies import Default
from aiomr.scheduler.speculation import Backup, DropBackup, Split
from aiomr.scheduler.state import Job, Stage, Task
from aiomr.scheduler.views import slow_nodes, view_stage

if TYPE_CHECKING:
    from aiomr.scheduler.core import Scheduler

_ANSWER_SECONDS = 0.5  # how long an idle worker is kept for the rest of a task that has been asked to split


class Stragglers:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._fleet = scheduler.fleet

    def review(self, job: Job) -> None:
        controls, now = job.spec.speculation, self._scheduler.now
        for stage in list(job.stages.values()):
            allowed = {"map": controls.maps or controls.split, "merge": False, "reduce": controls.reduces}[stage.kind]
            if not allowed or not stage.running or now < stage.next_round:
                continue
            view = view_stage(job, stage, now, 0.0 if self._fleet.open else self._fleet.startup)
            try:
                actions = list((controls.policy or Default())(view))
                if not all(isinstance(action, Backup | Split | DropBackup) for action in actions):
                    raise TypeError(f"a policy yields Backup, Split and DropBackup, not {actions!r}")
            except Exception as error:
                self._scheduler.fail(job, f"the speculation policy raised {error!r}", detail=error)
                return
            launched = self._carry_out(job, stage, view, actions) if actions else False
            stage.next_round = now + (controls.wait_after_backup if launched else controls.wait_after_none)

    def _carry_out(self, job: Job, stage: Stage, view: speculation.Stage, actions: list[speculation.Action]) -> bool:
        controls, now = job.spec.speculation, self._scheduler.now
        views = {task.name: task for task in view.running}
        backups = sum(task.backup is not None for task in view.running)
        cap = controls.cap(len(view.running), stage.total)
        # A reduce task's backup needs every map output, and one may be being redone.
        can_back_up = (
            controls.maps if stage.kind == "map" else not job.unfinished["map"] and not job.unfinished["merge"]
        )
        promised = sum(run.proposed is not None and now - run.proposed < _ANSWER_SECONDS for run in job.runs.values())
        idle = sum(node.vacancies for node in self._fleet.open.values()) - promised
        slow = slow_nodes(stage, view) if len(self._fleet.nodes) > 1 else set()
        launched = False
        for action in actions:
            if (seen := views.pop(action.task, None)) is None:
                continue
            task = stage.running[action.task]
            if isinstance(action, DropBackup):
                if seen.backup:
                    task.costly_since = seen.attempt.elapsed
                    self._scheduler.kill(task.runs[1], "killed by speculation", action.reason)
            elif isinstance(action, Backup) and can_back_up:
                if not seen.backup and backups < cap and self._back_up(job, task, action, slow):
                    backups, idle, launched = backups + 1, idle - 1, True
            elif seen.can_split and idle > 0:  # where backups are off, a split is the next best thing
                self._propose_split(task, action.reason, action.share if isinstance(action, Split) else 0.5)
                idle -= 1
        return launched

    def _back_up(self, job: Job, task: Task, action: Backup, slow: set[str]) -> bool:
        def suits(node: Node) -> bool:
            return len(self._fleet.nodes) == 1 or (node.name != task.runs[0].attempt.node and node.name not in slow)

        node = next(filter(suits, self._fleet.open.values()), None)
        if on_reserve := node is None and action.reserve:
            spare = (each for each in self._fleet.nodes.values() if each.has_reserve and not each.reserve_busy)
            node = next(filter(suits, spare), None)
            if node and not (node.busy == node.slots and self._scheduler.reserve_is_ready(node)):
                return False
        if node:
            self._scheduler.launch(job, task, node, "backup", action.reason, reserve=on_reserve)
        return node is not None

    def _propose_split(self, task: Task, reason: str, share: float) -> None:
        run = task.runs[0]
        end = task.end - int((run.attempt.size - run.pace.done) * min(max(share, 0), 1))
        if task.start < end < task.end:
            run.proposed, run.split_reason = self._scheduler.now, reason
            self._scheduler.order(ProposeSplit(run.attempt.worker, run.attempt.id, end))
