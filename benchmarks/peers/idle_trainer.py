"""A no-op trainer: it starts the players, counts their agent steps, and sends no actions."""

import argparse
import json
import queue
from pathlib import Path

from greenroom.environments.unity import messages
from greenroom.environments.unity.player import FIRST_BUILD_PORT, LaunchConfig, Player

parser = argparse.ArgumentParser()
parser.add_argument("config", type=Path)
parser.add_argument("--env", type=Path)
parser.add_argument("--seed", type=int)
parser.add_argument("--num-envs", type=int, default=1)
arguments = parser.parse_args()

(behavior_config,) = json.loads(arguments.config.read_text())["behaviors"].values()
launch_config = LaunchConfig(
    program=arguments.env, port=FIRST_BUILD_PORT, log_directory=Path("logs"), seed=arguments.seed
)
events, step_count = queue.SimpleQueue(), 0
players = [Player(launch_config, index, lambda *event: events.put(event)) for index in range(arguments.num_envs)]
while step_count < behavior_config["max_steps"]:
    player, _, message = events.get()
    step_count += sum(not record.done for entry in message.output.step.behaviors for record in entry.value.records)
    command = messages.STEP if player.stage == "playing" else messages.RESET
    player.send_reply(messages.create_reply(command, player.outbox))
    player.mark_playing()
for player in players:
    player.server.request_shutdown()
for player in players:
    player.close(graceful=True)
