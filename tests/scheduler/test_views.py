"""What a policy is shown."""

import aiomr


def test_a_policy_sees_the_worker_and_node_of_each_attempt():
    seen = set()

    def watch(stage):
        seen.update((task.name, task.attempt.worker, task.attempt.node) for task in stage.running)
        return []

    history = aiomr.simulate([1, 1, 1], speculation=aiomr.Speculation(policy=watch))

    assert seen == {(attempt.task, attempt.worker, attempt.node) for attempt in history.attempts}
