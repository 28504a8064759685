import runpy
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_grpo_raises_the_reward():
    rewards = [reward for reward, _ in runpy.run_path(str(EXAMPLES / "grpo.py"))["train"](80)]
    assert rewards[0] < 0.15
    assert min(rewards[-5:]) > 0.5
