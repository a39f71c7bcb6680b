"""The provisioner under the workloads of `bench provision`."""

import pytest

from condor_hooks.testbed.bench import provision as bench


@pytest.mark.parametrize("policy", ["demand", "vacuum"])
def test_a_small_replay_keeps_its_nodes_busy_and_within_the_cap_and_the_budget(policy):
    free = bench.replay("steady", 1, nodes=12, POLICY=policy)
    assert free.useful / free.allocated > 0.95 and free.most_held == 12
    assert (
        8000 < bench.replay("steady", 1, nodes=12, POLICY=policy, BUDGET=9000, BUDGET_PERIOD="day").busiest_day <= 9000
    )
