"""Importing this module registers each built-in scene with Gymnasium, as `greenroom/CarObstacle-v0` and so on."""

import pkgutil
from typing import TYPE_CHECKING

import gymnasium
import numpy as np

from greenroom.core.spaces import Spaces
from greenroom.core.spec import DEFAULT_BEHAVIOR
from greenroom.environments.contract import MASK_KEY, SUCCESS_KEY
from greenroom.environments.gymnasium.spaces import create_gymnasium_space
from greenroom.environments.gymnasium.types import Info, UserValue
from greenroom.scenes import ARENAS, BUILT_IN_SCENES
from greenroom.utils.seeding import draw_environment_seed

if TYPE_CHECKING:
    from greenroom.scenes.base import Scene

RENDER_WIDTH = 480


class SceneEnv(gymnasium.Env[UserValue, UserValue]):
    """A scene, or the name of a built-in one, as a Gymnasium environment. Keyword arguments set its parameters."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}  # noqa: RUF012 (Gymnasium's convention)

    def __init__(self, scene: "Scene | str", render_mode: str | None = None, **parameters: object) -> None:
        # Imported here, so that registering the ids does not import JAX.
        from greenroom.scenes.environment import SceneEnvironment
        from greenroom.scenes.validation import check_scene

        default_scene: Scene = pkgutil.resolve_name(BUILT_IN_SCENES[scene])() if isinstance(scene, str) else scene
        self.scene = default_scene.with_parameters(parameters)
        check_scene(self.scene)
        self.render_mode = render_mode
        self.metadata = self.metadata | {"render_fps": self.scene.frames_per_second}
        self._spaces = Spaces.from_spec(self.scene.spec)
        self._environment = SceneEnvironment(self.scene, 1, is_rendered=render_mode is not None)
        self._needs_reset = True
        self.observation_space, self.action_space = (
            create_gymnasium_space(self._spaces.observation),
            create_gymnasium_space(self._spaces.action),
        )

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[UserValue, Info]:
        super().reset(seed=seed)
        self._needs_reset = False
        requests = self._environment.reset(draw_environment_seed(self.np_random), once=True)[DEFAULT_BEHAVIOR].requests
        return self._spaces.decode_observations(requests.observations)[0], self._create_info(requests.masks)

    def step(self, action: UserValue) -> tuple[UserValue, float, bool, bool, Info]:
        if self._needs_reset:
            raise gymnasium.error.ResetNeeded("The episode is over. Call reset() before step().")
        turns = self._environment.step({DEFAULT_BEHAVIOR: self._spaces.encode_actions([action])})
        endings, requests, _ = turns[DEFAULT_BEHAVIOR]
        if endings is None:
            observation = self._spaces.decode_observations(requests.observations)[0]
            return observation, float(requests.rewards[0]), False, False, self._create_info(requests.masks)
        self._needs_reset = True
        observation = self._spaces.decode_observations(endings.observations)[0]
        terminated, success = bool(endings.terminal[0]), endings.successes[0]
        info = {} if np.isnan(success) else {SUCCESS_KEY: bool(success)}
        return observation, float(endings.rewards[0]), terminated, not terminated, info

    def _create_info(self, masks: np.ndarray) -> Info:
        return {MASK_KEY: masks[0].astype(np.int8)} if self.scene.overrides_method("allowed") else {}

    def render(self) -> UserValue:
        return self._environment.render(0, RENDER_WIDTH) if self.render_mode else None


def _register_built_in_scenes() -> None:
    for name, import_path in BUILT_IN_SCENES.items():
        if name not in ARENAS:
            class_name = import_path.partition(":")[2]
            gymnasium.register(f"greenroom/{class_name}-v0", f"{__name__}:SceneEnv", kwargs={"scene": name})


_register_built_in_scenes()
