"""Read RL Zoo's study, or evaluate a run's best model on the episode seeds of `common.evaluate_in_gymnasium`.

Runs in the `sb3` peer environment.
"""

import json
import statistics
import sys
from pathlib import Path

import gymnasium
import optuna
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

if sys.argv[1] == "study":
    study = optuna.load_study(storage=sys.argv[2], study_name="study")
    print(json.dumps({"best": study.best_trial.number, "trials": f"{len(study.trials)}, best {study.best_value:.0f}"}))
    sys.exit()

run_directory, environment, returns = Path(sys.argv[2]), gymnasium.make(sys.argv[3]), []
model = PPO.load(run_directory / "best_model.zip", device="cpu")
normalizer_path = run_directory / sys.argv[3] / "vecnormalize.pkl"
normalize = None
if normalizer_path.exists():
    normalize = VecNormalize.load(normalizer_path, DummyVecEnv([lambda: environment])).normalize_obs
for episode_index in range(100):
    (observation, _), episode_return, is_done = environment.reset(seed=2**31 + episode_index), 0.0, False
    while not is_done:
        action, _ = model.predict(normalize(observation) if normalize else observation, deterministic=True)
        observation, reward, terminated, truncated, _ = environment.step(action)
        episode_return, is_done = episode_return + float(reward), terminated or truncated
    returns.append(episode_return)
print(json.dumps({"score": statistics.mean(returns)}))
