"""Ask a job's policy what to do about its slow tasks, and do what the caps and the free workers allow."""

from __future__ import annotations

from aiomr.scheduler import speculation
from aiomr.scheduler.fleet import NodeState
from aiomr.scheduler.ledger import Ledger
from aiomr.scheduler.policies import Default
from aiomr.scheduler.recovery import Recovery
from aiomr.scheduler.speculation import Action, Backup, DropBackup, Split
from aiomr.scheduler.splitting import Splitter
from aiomr.scheduler.state import AttemptState, JobState, StageState, TaskState
from aiomr.scheduler.views import slow_and_stalled_nodes, view_stage

_ANSWER_SECONDS = 0.5  # how long an unanswered proposal to split reserves an idle worker and delays a backup
_DEFAULT = Default()


class Stragglers:
    def __init__(self, ledger: Ledger, recovery: Recovery, splitter: Splitter) -> None:
        self._ledger = ledger
        self._recovery = recovery
        self._splitter = splitter
        self._fleet = ledger.fleet

    def review(self, job: JobState) -> None:
        """Ask the policy about each of the job's stages that is due for it."""
        controls, now = job.spec.speculation, self._ledger.now
        backed_up = {"map": controls.maps, "merge": controls.maps, "reduce": controls.reduces}
        for stage in job.stages.values():
            is_wanted = backed_up[stage.kind] or (controls.split and stage.kind != "merge")
            if not is_wanted or not stage.running or now < stage.next_round:
                continue
            view = view_stage(job, stage, now, self._fleet)
            try:
                actions = list((controls.policy or _DEFAULT)(view))
                if not all(isinstance(action, Action) for action in actions):
                    raise TypeError(f"a policy yields Backup, Split and DropBackup, not {actions!r}")
            except BaseException as error:
                self._ledger.fail(job, f"the speculation policy raised {error!r}", detail=error)
                return
            launched = self._carry_out(job, stage, view, actions) if actions else False
            stage.next_round = now + (controls.wait_after_backup if launched else controls.wait_after_none)

    def _carry_out(self, job: JobState, stage: StageState, view: speculation.Stage, actions: list[Action]) -> bool:
        """Take the first action for each task, where it is allowed. Return whether a backup was launched."""
        controls = job.spec.speculation
        views = {task.name: task for task in view.running}
        room = controls.cap(len(view.running), stage.total) - sum(task.backup is not None for task in view.running)
        # A reduce task's backup or new piece reads every map output, so it must wait while a map task is redone.
        if stage.kind == "reduce" and job.unfinished["map"]:
            actions = [action for action in actions if isinstance(action, DropBackup)]
        can_back_up = controls.maps if stage.kind == "map" else controls.reduces
        promised = sum(map(self._is_answering, job.active.values()))
        idle = min(sum(node.vacancies for node in self._fleet.vacant.values()), job.room) - promised
        slow, stalled = slow_and_stalled_nodes(job, stage, view) if len(self._fleet.nodes) > 1 else (set(), set())
        launched = False
        for action in actions:
            if (seen := views.pop(action.task, None)) is None:
                continue
            task = stage.running[action.task]
            if isinstance(action, DropBackup):
                if seen.backup:
                    task.costly_since = seen.attempt.elapsed
                    self._ledger.kill(task.active[1], "killed by speculation", action.reason)
            elif isinstance(action, Backup) and stage.kind == "merge":  # a merge can run on no other node
                self._recovery.drop_merge(job, task, "killed by speculation", action.reason)
            elif isinstance(action, Backup) and can_back_up:
                if room >= 1 and self._may_back_up(job, task) and self._back_up(job, task, action, slow, stalled):
                    room, idle, launched = room - 1, idle - (not task.active[1].on_reserve), True
            elif seen.can_split and idle > 0:  # where backups are off, a split is the next best thing
                self._splitter.split(task.active[0], action.reason, action.share if isinstance(action, Split) else 0.5)
                idle -= 1
        return launched

    def _may_back_up(self, job: JobState, task: TaskState) -> bool:
        return (
            len(task.active) == 1
            and job.room > 0
            and task.failures < job.spec.max_attempts
            and not self._is_answering(task.active[0])
        )

    def _is_answering(self, running: AttemptState) -> bool:
        return running.proposed is not None and self._ledger.now - running.proposed < _ANSWER_SECONDS

    def _back_up(self, job: JobState, task: TaskState, action: Backup, slow: set[str], stalled: set[str]) -> bool:
        """Launch a backup, if possible, and return whether that was done.

        On a cluster it never goes to the original's node or a `slow` one, and to a `stalled` one only as a last resort.
        """
        home = task.active[0].attempt.node if len(self._fleet.nodes) > 1 else None

        def suits(node: NodeState) -> bool:
            return node.name != home and node.name not in slow

        vacant = list(filter(suits, self._fleet.vacant.values()))
        node = next((each for each in vacant if each.name not in stalled), next(iter(vacant), None))
        if on_reserve := node is None and action.reserve:
            node = next(filter(suits, self._fleet.with_spare_reserve()), None)
            if node and not self._fleet.call_reserve(node, self._ledger.now):
                return False
        if node:
            self._ledger.launch(job, task, node, "backup", action.reason, reserve=on_reserve)
        return node is not None
