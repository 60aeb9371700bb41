"""A fake Unity build that does not import JAX, with fault injection.

In the behavior `Pick`, three agents observe a sign and are rewarded for a matching continuous and discrete action, for
three steps. They are respawned with new ids for each episode. The behavior `Late` appears at step `--late`, and
requests a decision on every second step.
"""

import argparse
import json
import os
import sys
import time
from pathlib import Path

import grpc
import numpy as np

from greenroom.environments.unity import messages, side_channels
from greenroom.environments.unity.side_channels import Statistic

EPISODE_LENGTH = 3
ACTION_SPEC = {"continuous": 1, "discrete": 1, "branches": [3]}
LATE_KEY = "Late?team=1"

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--mlagents-port", type=int)
parser.add_argument("-logFile")
parser.add_argument("--fault", default="")
parser.add_argument("--after", type=int, default=0, help="the step at which the fault is injected")
parser.add_argument("--once", type=Path, help="a marker file that prevents the fault from recurring after a restart")
parser.add_argument("--late", type=int, default=10**9)
parser.add_argument("--agents", type=int, default=3)
parser.add_argument("--package", default="")
parser.add_argument("--name", default="Pick")
parser.add_argument("--second-name", help="adds a behavior with the same task and one more agent")
options, _ = parser.parse_known_args()
log_file = Path(options.logFile or os.devnull).open("w", buffering=1)  # noqa: SIM115


def log_event(**event):
    print(json.dumps(event), file=log_file)


def create_message(**output):
    return messages.Message(header={"status": 200}, output=output)


def add_record(records, agent_id, sign, reward, **flags):
    record = records.add(id=agent_id, reward=reward, masked_actions=b"\0\0\1", **flags)
    record.observations.add(shape=[1], name="sign").floats.data = np.float32(sign).tobytes()


class SignBehavior:
    def __init__(self, name, agent_count, rng):
        self.key, self.agent_count, self.rng = f"{name}?team=0", agent_count, rng
        self.signs, self.rewards, self.first_id = rng.choice([-1, 1], agent_count), np.zeros(agent_count), 0

    def apply_actions(self, actions):
        self.rewards = np.zeros(self.agent_count)
        for index, action in enumerate(actions):
            value, choice, sign = np.frombuffer(action.continuous, "<f4")[0], action.discrete[0], self.signs[index]
            assert abs(value) <= 1 and choice != 2
            self.rewards[index] = (choice == (sign > 0)) - abs(value - sign / 2)

    def write_records(self, message, is_done):
        records = message.output.step.behaviors.add(key=self.key).value.records
        self.signs = self.rng.choice([-1, 1], self.agent_count)
        if is_done:
            for index in range(self.agent_count):
                add_record(records, self.first_id + index, 0, self.rewards[index], done=True)
            self.first_id, self.rewards = self.first_id + self.agent_count, np.zeros(self.agent_count)
        for index in range(self.agent_count):
            add_record(records, self.first_id + index, self.signs[index], self.rewards[index])


def inject_fault(fault, send_bytes):
    if options.once:
        if options.once.exists():
            return
        options.once.touch()
    log_event(injected_fault=fault)
    if fault == "hang":
        time.sleep(1000)
    elif fault == "stop":
        send_bytes(messages.create_shutdown_message().SerializeToString(), timeout=2)
    elif fault == "garbage":
        send_bytes(b"\xff\xff\xff\xff")
    elif fault == "huge":
        send_bytes(bytes(2**21))
    elif fault == "enormous":
        send_bytes(bytes(300 * 2**20))
    elif fault == "vast":
        message = create_message()
        message.output.initialization_output.behaviors.add(name="Vast", actions={"continuous": 1})
        message.output.step.behaviors.add(key="Vast").value.records.add().observations.add(shape=[3, 10**5, 10**5])
        send_bytes(message.SerializeToString())
    sys.exit(0 if fault == "stop" else 7)


def log_side_channel(side_channel, step):
    for channel_id, payload in side_channels.iterate_frames(side_channel):
        if channel_id == side_channels.PARAMETERS:
            name, sampler, _ = side_channels.read_parameter(payload)
            log_event(parameter=name, step=step, **sampler.model_dump())
        elif payload[0] == side_channels.TIME_SCALE:
            log_event(time_scale=float(np.frombuffer(payload, "<f4")[1]))


def main():
    log_event(pid=os.getpid(), argv=sys.argv[1:])
    if options.fault == "never connects":
        time.sleep(1000)
    channel = grpc.insecure_channel(f"127.0.0.1:{options.mlagents_port}", [("grpc.max_reconnect_backoff_ms", 100)])
    send_bytes = channel.unary_unary(f"/{messages.SERVICE}/{messages.METHOD}")

    def send_message(message):
        return messages.Message.FromString(send_bytes(message.SerializeToString(), wait_for_ready=True))

    version = "2.0.0" if options.fault == "version" else "1.5.0"
    handshake = create_message(initialization_output={"version": version, "package": options.package})
    settings = send_message(handshake).input.initialization_input
    log_event(seed=settings.seed, areas=settings.areas)
    rng, reply = np.random.default_rng(settings.seed), send_message(messages.Message(header={"status": 200}))
    if options.fault == "no agents":
        time.sleep(1000)
    behaviors = [SignBehavior(options.name, options.agents, rng)]
    if options.second_name:
        behaviors.append(SignBehavior(options.second_name, options.agents + 1, rng))
    step = episode_step = 0
    while reply.header.status == 200 and (step_input := reply.input.step).command != messages.QUIT:
        log_side_channel(step_input.side_channel, step)
        actions = {entry.key: entry.value.actions for entry in step_input.behaviors}
        for behavior in behaviors:
            behavior.apply_actions(actions.get(behavior.key, ()))
        if options.fault == "nan" and step == options.after:
            behaviors[0].rewards.fill(np.nan)
        elif options.fault and step == options.after:
            inject_fault(options.fault, send_bytes)
        step, episode_step, message = step + 1, episode_step + 1, create_message()
        if step_input.command == messages.RESET:
            episode_step = 0
            log_event(reset=step)
        new_keys = [behavior.key for behavior in behaviors] if step == 1 else []
        for key in new_keys + ([LATE_KEY] if step == options.late else []):
            message.output.initialization_output.behaviors.add(name=key, actions=ACTION_SPEC)
        for behavior in behaviors:
            behavior.write_records(message, is_done=episode_step == EPISODE_LENGTH)
        if episode_step == EPISODE_LENGTH:
            episode_step = 0
            statistics = [
                Statistic(name, value, aggregation) for aggregation, name in enumerate("abcd") for value in (1, 3)
            ]
            message.output.step.side_channel = b"".join(map(side_channels.encode_statistic_frame, statistics))
        if step >= options.late and (step - options.late) % 2 == 0:
            add_record(message.output.step.behaviors.add(key=LATE_KEY).value.records, -1, 1, 1)
        reply = send_message(message)
    log_event(quit=True)


main()
