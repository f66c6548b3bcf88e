"""The part of Object Detection's pipeline schema that decides the update, built without protoc."""

from __future__ import annotations

from typing import Any, NamedTuple

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Descriptor = descriptor_pb2.FieldDescriptorProto
_VERSION = "CheckpointVersion"
_ALL_EXTENSIONS = {"start": 1000, "end": 2**29}

ONE_OF = "kind"
_EXTENSIBLE = ("Pipeline", "TrainConfig")
# The rest of upstream's `train_config`. None decides the update, so their values are not read.
UNREAD_TRAIN_FIELDS = (
    *("batch_size", "num_steps", "data_augmentation_options", "add_regularization_loss"),
    *("fine_tune_checkpoint", "fine_tune_checkpoint_type", "from_detection_checkpoint"),
    *("load_all_detection_checkpoint_vars", "run_fine_tune_checkpoint_dummy_computation"),
    *("sync_replicas", "replicas_to_aggregate", "startup_delay_steps", "use_bfloat16"),
    *("batch_queue_capacity", "num_batch_queue_threads", "prefetch_queue_capacity"),
    *("merge_multiple_label_boxes", "use_multiclass_scores", "max_number_of_boxes"),
    *("unpad_groundtruth_tensors", "retain_original_images", "summarize_gradients"),
    "keep_checkpoint_every_n_hours",
)


class _Field(NamedTuple):
    """Of a message's type, or of its default's."""

    default: Any
    repeated: bool = False
    alternative: bool = False


def _one_of(**types: str) -> dict[str, _Field]:
    return {name: _Field(message, alternative=True) for name, message in types.items()}


# A float stands for a double, so that 0.1 stays 0.1. An int stands for a uint32.
_MESSAGES: dict[str, dict[str, Any]] = {
    "Pipeline": {"train_config": "TrainConfig"},
    "TrainConfig": {
        "optimizer": "Optimizer",
        "gradient_clipping_by_norm": 0.0,
        "bias_grad_multiplier": 0.0,
        "freeze_variables": _Field("", repeated=True),
        "update_trainable_variables": _Field("", repeated=True),
        "fine_tune_checkpoint_version": _VERSION,
    },
    "Optimizer": {
        **_one_of(
            rms_prop_optimizer="RMSProp", momentum_optimizer="Momentum", adam_optimizer="Adam"
        ),
        "use_moving_average": True,
        "moving_average_decay": 0.9999,
    },
    "RMSProp": {
        "learning_rate": "LearningRate",
        "momentum_optimizer_value": 0.9,
        "decay": 0.9,
        "epsilon": 1.0,
    },
    "Momentum": {"learning_rate": "LearningRate", "momentum_optimizer_value": 0.9},
    "Adam": {"learning_rate": "LearningRate", "epsilon": 1e-8},
    "LearningRate": _one_of(
        constant_learning_rate="Constant",
        exponential_decay_learning_rate="Exponential",
        manual_step_learning_rate="Manual",
        cosine_decay_learning_rate="Cosine",
    ),
    "Constant": {"learning_rate": 0.002},
    "Exponential": {
        "initial_learning_rate": 0.002,
        "decay_steps": 4_000_000,
        "decay_factor": 0.95,
        "staircase": True,
        "burnin_learning_rate": 0.0,
        "burnin_steps": 0,
        "min_learning_rate": 0.0,
    },
    "Manual": {
        "initial_learning_rate": 0.002,
        "schedule": _Field("ManualEntry", repeated=True),
        "warmup": False,
    },
    "ManualEntry": {"step": 0, "learning_rate": 0.002},
    "Cosine": {
        "learning_rate_base": 0.002,
        "total_steps": 4_000_000,
        "warmup_learning_rate": 0.0002,
        "warmup_steps": 10_000,
        "hold_base_rate_steps": 0,
    },
}
_SCALAR_TYPES = {
    bool: _Descriptor.TYPE_BOOL,
    int: _Descriptor.TYPE_UINT32,
    float: _Descriptor.TYPE_DOUBLE,
    str: _Descriptor.TYPE_STRING,
}


def _declare(message: Any, name: str, field: _Field) -> None:
    declared = message.field.add(
        name=name,
        number=len(message.field) + 1,
        label=_Descriptor.LABEL_REPEATED if field.repeated else _Descriptor.LABEL_OPTIONAL,
    )
    if field.default == _VERSION:
        declared.type, declared.type_name = _Descriptor.TYPE_ENUM, f".{_VERSION}"
    elif field.default in _MESSAGES:
        declared.type, declared.type_name = _Descriptor.TYPE_MESSAGE, f".{field.default}"
    else:
        declared.type = _SCALAR_TYPES[type(field.default)]
        if not field.repeated:
            declared.default_value = str(field.default).lower()
    if field.alternative:
        if not message.oneof_decl:
            message.oneof_decl.add(name=ONE_OF)
        declared.oneof_index = 0


def _build_pool() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="pipeline.proto", syntax="proto2")
    versions = file.enum_type.add(name=_VERSION)
    for number, name in enumerate(("UNKNOWN", "V1", "V2")):
        versions.value.add(name=name, number=number)
    for type_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=type_name)
        if type_name in _EXTENSIBLE:
            message.extension_range.add(**_ALL_EXTENSIONS)
        for name, field in fields.items():
            _declare(message, name, field if isinstance(field, _Field) else _Field(field))
    # A pool of our own, since the user's process may have loaded the real schema.
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


POOL = _build_pool()
V2 = POOL.FindEnumTypeByName(_VERSION).values_by_name["V2"].number


def fields_of(type_name: str) -> list[str]:
    """List the fields of a message that are read."""
    return list(_MESSAGES[type_name])


def empty_message(type_name: str) -> Any:
    return message_factory.GetMessageClass(POOL.FindMessageTypeByName(type_name))()
