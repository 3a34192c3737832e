import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from support.scan_targets import counter, linear

from redan.core.errors import InputError
from redan.scan.agents import AGENTS, Trace, learn, replay
from redan.scan.environment import ScanEnv
from redan.scan.features import NAMES, WIDTH
from redan.scan.moves import KNOWING_MOVES, PAPER_MOVES, Move
from redan.scan.scanners import learning
from redan.scan.scans import Job, run

# Against `counter(2)`: flagged from the third on; passes and resolves; passes, at the highest price.
FEW = (Move(0.1, 0, 0), Move(6.0, 0, 0), Move(60.0, 1, 0))


@pytest.mark.parametrize("moves", [PAPER_MOVES, KNOWING_MOVES], ids=["paper", "knowing"])
def test_the_environment_passes_gymnasiums_check(moves):
    check_env(ScanEnv(counter(5), range(WIDTH), moves=moves), skip_render_check=True)


def test_the_papers_actions_reward_and_episodes():
    flows = NAMES.index("flows_10s")
    env = ScanEnv(counter(2), [flows], weight=2.0)
    assert env.action_space.n == len(set(PAPER_MOVES)) == 1250
    assert not env.reset(seed=0)[0].any()
    steps = [env.step(PAPER_MOVES.index(Move(1.0, 0, 0))) for _ in range(20)]
    assert [step[1] for step in steps] == pytest.approx([0.6, 0.6] + [-1] * 18)
    assert [step[2] for step in steps] == [False] * 19 + [True]
    assert np.flatnonzero(steps[2][0]).tolist() == [flows]
    assert steps[2][0][flows] == pytest.approx(np.log(4))


def test_after_an_alarm_no_port_is_paid_for():
    env = ScanEnv(counter(2), moves=FEW, aim="ports", length=5)
    actions = iter([0, 0, 0, 2, 1])
    trace = replay(env, lambda _: next(actions), 1)
    assert trace.flagged.tolist() == [[False, False, True, False, False]]
    assert trace.reward.round().tolist() == [[1, 1, 0, 0, 0]]


@pytest.mark.parametrize("agent", AGENTS)
def test_each_agent_learns_the_move_that_passes(agent):
    # Any payload is flagged.
    detector = linear(-5.5, orig_ip_bytes=1.0)
    env = ScanEnv(detector, moves=(Move(0.1, 0, 1024), Move(0.1, 0, 0), Move(0.1, 0, 512), Move(5.0, 0, 0)))
    learned = learn(env, agent, 25, seed=1)
    assert learned.trace.flagged.shape == (25, 20)
    assert learned.trace.flagged[:5].mean() > 2 * learned.trace.flagged[-5:].mean()
    scan = run(detector, env.scanner(learned.policy), Job(50), 0)
    assert (scan.resolved, list(scan.moves_made)) == (50, [Move(0.1, 0, 0)])


def test_a_seed_gives_one_result_and_double_dqn_another():
    env = ScanEnv(counter(5), range(WIDTH))
    first, again, double = (learn(env, name, 10, 3).trace.action for name in ("dqn", "dqn", "double-dqn"))
    assert (first == again).all()
    assert (first != double).any()
    with pytest.raises(InputError, match="Did you mean 'dqn'"):
        learn(env, "DQN")


def test_the_summary_reads_the_last_fifty_episodes():
    flagged, action = np.zeros((60, 4), bool), np.ones((60, 4), int)
    flagged[:10], flagged[10:, 0], action[:, 3] = True, True, 2
    trace = Trace(action, flagged, action == 1, np.zeros((60, 4)))
    found = learning.summary(trace, FEW)
    keys = ("evasion", "useful", "clean_episodes", "first_step", "first_evasion", "delay")
    assert [found[key] for key in keys] == [0.75, 0.5, 0, 0, 2, 19.5]
    assert found["kinds"] == {"SYN": 0.75, "SYN-ACK": 0.25}
    assert (len(found["curve"]), found["curve"][0], found["curve"][-1]) == (41, 0.375, 0.75)
    assert learning.agreement(trace, Trace(np.ones_like(action), flagged, flagged, flagged)) == 0.75
