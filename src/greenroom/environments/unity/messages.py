"""The protobuf messages of ML-Agents, declared at run time so that no code is generated and no version is pinned.

Field numbers and types follow the protocol, and field names are ours. Packed floats and booleans are declared as
`bytes`, which has the same wire format and lets NumPy read them without a Python object for each value.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from greenroom.core.spec import Spec

type ProtoMessage = Any
"""A message class that is built below, or an instance of one. Its fields exist only at run time."""

SERVICE = "communicator_objects.UnityToExternalProto"
METHOD = "Exchange"
VERSION = "1.5.0"
OK, SHUTDOWN = 200, 400
"""Values of `Header.status`."""
STEP, RESET, QUIT = 0, 1, 2
"""Values of `StepInput.command`."""
GOAL_SIGNAL = 1
"""The `Observation.kind` of a goal sensor."""

CAPABILITIES = dict.fromkeys(["base", "pngs", "mapping", "hybrid", "analytics", "variable_length", "groups"], True)

_PACKAGE = "greenroom"


class PlayerError(Exception):
    """Why a connection cannot continue. The message completes a sentence whose subject is the player."""


def _declare_message(message_name: str, /, **fields: tuple[int, str]) -> descriptor_pb2.DescriptorProto:
    """Each field is its number and its type: a scalar or a message name, after `*` if the field is repeated."""
    field_class = descriptor_pb2.FieldDescriptorProto
    descriptor = descriptor_pb2.DescriptorProto(name=message_name)
    for field_name, (number, declared_type) in fields.items():
        type_name = declared_type.lstrip("*")
        label = field_class.LABEL_OPTIONAL if type_name == declared_type else field_class.LABEL_REPEATED
        field = descriptor.field.add(name=field_name, number=number, label=label)
        if type_name[0].isupper():
            field.type, field.type_name = field_class.TYPE_MESSAGE, f".{_PACKAGE}.{type_name}"
        else:
            field.type = getattr(field_class, f"TYPE_{type_name.upper()}")
    return descriptor


# "Output" is what Unity sends, and "input" what it receives. A protobuf map is declared as its repeated entries.
_DESCRIPTORS = [
    _declare_message("Message", header=(1, "Header"), output=(2, "Output"), input=(3, "Input")),
    _declare_message("Header", status=(1, "int32")),
    _declare_message("Output", step=(1, "StepOutput"), initialization_output=(2, "InitializationOutput")),
    _declare_message("Input", step=(1, "StepInput"), initialization_input=(2, "InitializationInput")),
    _declare_message(
        "InitializationOutput",
        name=(1, "string"),
        version=(2, "string"),
        behaviors=(5, "*BehaviorSpec"),
        package=(7, "string"),
        capabilities=(8, "Capabilities"),
    ),
    _declare_message(
        "InitializationInput",
        seed=(1, "int32"),
        version=(2, "string"),
        package=(3, "string"),
        capabilities=(4, "Capabilities"),
        areas=(5, "int32"),
    ),
    _declare_message("Capabilities", **{name: (number, "bool") for number, name in enumerate(CAPABILITIES, 1)}),
    _declare_message(
        "BehaviorSpec",
        legacy_action_sizes=(3, "*int32"),
        legacy_is_continuous=(6, "int32"),
        name=(7, "string"),
        is_training=(8, "bool"),
        actions=(9, "ActionSpec"),
    ),
    _declare_message("ActionSpec", continuous=(1, "int32"), discrete=(2, "int32"), branches=(3, "*int32")),
    _declare_message("StepOutput", behaviors=(2, "*RecordsEntry"), side_channel=(3, "bytes")),
    _declare_message("RecordsEntry", key=(1, "string"), value=(2, "Records")),
    _declare_message("Records", records=(1, "*Record")),
    _declare_message(
        "Record",
        reward=(7, "float"),
        done=(8, "bool"),
        interrupted=(9, "bool"),
        id=(10, "int32"),
        masked_actions=(11, "bytes"),
        observations=(13, "*Observation"),
        group=(14, "int32"),
        group_reward=(15, "float"),
    ),
    _declare_message(
        "Observation",
        shape=(1, "*int32"),
        compression=(2, "int32"),
        pngs=(3, "bytes"),
        floats=(4, "Floats"),
        mapping=(5, "*int32"),
        dimensions=(6, "*int32"),
        kind=(7, "int32"),
        name=(8, "string"),
    ),
    _declare_message("Floats", data=(1, "bytes")),
    _declare_message("StepInput", behaviors=(1, "*ActionsEntry"), command=(4, "int32"), side_channel=(5, "bytes")),
    _declare_message("ActionsEntry", key=(1, "string"), value=(2, "Actions")),
    _declare_message("Actions", actions=(1, "*Action")),
    _declare_message("Action", legacy_values=(1, "bytes"), continuous=(6, "bytes"), discrete=(7, "*int32")),
    _declare_message("Pair", record=(1, "Record"), action=(2, "Action")),
    _declare_message(
        "RecordingHeader",
        version=(1, "int32"),
        name=(2, "string"),
        records=(3, "int32"),
        episodes=(4, "int32"),
        mean_reward=(5, "float"),
    ),
]


def _build_message_classes(*names: str) -> list[ProtoMessage]:
    pool = descriptor_pool.DescriptorPool()  # Not the default pool, so that mlagents_envs can be imported too.
    pool.Add(
        descriptor_pb2.FileDescriptorProto(
            name=f"{_PACKAGE}.proto", package=_PACKAGE, syntax="proto3", message_type=_DESCRIPTORS
        )
    )
    return [message_factory.GetMessageClass(pool.FindMessageTypeByName(f"{_PACKAGE}.{name}")) for name in names]


Message, BehaviorSpec, Pair, RecordingHeader = _build_message_classes(
    "Message", "BehaviorSpec", "Pair", "RecordingHeader"
)


def encode_action_spec(spec: Spec) -> dict[str, int | list[int]]:
    """Return the fields of the `ActionSpec` message for `spec`."""
    branch_sizes = [branch.size for branch in spec.branches]
    return {"continuous": len(spec.continuous), "discrete": len(branch_sizes), "branches": branch_sizes}


def create_reply(command: int = STEP, side_channel: bytes = b"") -> ProtoMessage:
    message = Message()
    message.header.status, step = OK, message.input.step
    step.SetInParent()  # Unity requires the field even when it is empty.
    step.command, step.side_channel = command, side_channel
    return message


def create_shutdown_message() -> ProtoMessage:
    """Return the message with which either side closes the connection."""
    return Message(header={"status": SHUTDOWN})


def get_behavior_name(behavior_key: str) -> str:
    """Return the name in a key such as `Striker?team=1`."""
    return behavior_key.partition("?")[0]
