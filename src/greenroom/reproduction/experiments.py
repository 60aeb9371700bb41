"""The paper's experiments, with their settings and step budgets."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from greenroom.core.types import JsonObject

PAPER_BUFFER_SIZE = 10_240
PAPER_SETTINGS: JsonObject = {
    "hidden": [128, 128],
    "activation": "swish",
    "minibatch": 1024,
    "epochs": 3,
    "horizon": 64,
    "clip": 0.2,
    "entropy": 0.005,
    "discount": 0.99,
    "gae_lambda": 0.95,
    "learning_rate": 3e-4,
    "schedule": "linear",
    "gradient_limit": None,
    "normalize_observations": False,
    "normalize_returns": False,
    "shaping": None,
    "vary": None,
}
"""The paper's hyperparameter table is unavailable. These are ML-Agents' defaults at the time, without training aids."""

PAPER, PRESET = "paper's recipe", "our preset"
RECIPE_SUFFIXES = {PAPER: "paper", PRESET: "preset"}
"""The suffix of each recipe's run directory."""
FINAL_EPISODE_COUNT = 1000
LARGE_AGENT_COUNT = 128


@dataclass(frozen=True)
class Experiment:
    name: str
    title: str
    scene: str
    steps: int
    """The step budget of the paper's recipe without `--full`. The preset specifies its own."""
    full_steps: int
    agents: int = 16
    game: Mapping[str, object] = field(default_factory=dict)

    def get_recipes(self, full: bool) -> dict[str, JsonObject]:
        """Return the training settings of each recipe."""
        shared: JsonObject = {
            "game": self.game,
            "agents": self.agents,
            "final_episodes": FINAL_EPISODE_COUNT,
            "evaluation_episodes": 100,
            "evaluations": 30,
        }
        paper = {"steps": self.full_steps if full else self.steps, "rollout": PAPER_BUFFER_SIZE // self.agents}
        return {PAPER: shared | PAPER_SETTINGS | paper, PRESET: shared}


# The paper gives 5M steps for `line` alone, and that serves as the full budget of the others too.
EXPERIMENTS = (
    Experiment("line-one", "line, one agent", "line", 500_000, 5_000_000, agents=1),
    Experiment("line-many", f"line, {LARGE_AGENT_COUNT} agents", "line", 500_000, 5_000_000, agents=LARGE_AGENT_COUNT),
    Experiment("space", "space", "space", 1_500_000, 5_000_000),
    Experiment("car", "car", "car", 1_000_000, 5_000_000),
    Experiment(
        "obstacle-beside", "car-obstacle, target beside the box (the paper's)", "car-obstacle", 1_000_000, 5_000_000,
        game={"target_beside": True},
    ),
    Experiment("obstacle-behind", "car-obstacle, target behind the box", "car-obstacle", 1_000_000, 5_000_000),
)  # fmt: skip

ABLATIONS: dict[str, dict[str, JsonObject]] = {
    "car": {"ahead": {"max_bearing": 90}, "behind": {"min_bearing": 90}},
    "car-obstacle": {"blank": {"rays_blank": True}},
}
"""By scene, the parameter changes under which trained policies are evaluated to test the paper's explanations."""
