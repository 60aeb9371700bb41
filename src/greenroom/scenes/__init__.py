"""Scenes: environments written as pure JAX functions, so that their rollouts compile."""

BUILT_IN_SCENES = {
    "cartpole": "greenroom.scenes.cartpole:CartPole",
    "pendulum": "greenroom.scenes.pendulum:Pendulum",
    "line": "greenroom.scenes.line:Line",
    "space": "greenroom.scenes.space:Space",
    "car": "greenroom.scenes.car:Car",
    "car-obstacle": "greenroom.scenes.car_obstacle:CarObstacle",
    "beacon": "greenroom.scenes.beacon:Beacon",
    "signpost": "greenroom.scenes.signpost:Signpost",
    "berries": "greenroom.scenes.berries:Berries",
    "maze": "greenroom.scenes.maze:Maze",
    "rally": "greenroom.scenes.rally:Rally",
    "gate": "greenroom.scenes.gate:Gate",
}
"""Import strings, so that a Gymnasium target never waits for JAX to be imported."""

ARENAS = ("rally", "gate")
"""The built-in scenes that have several players."""
