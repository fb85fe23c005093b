from google.protobuf import struct_pb2 as _struct_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Spec(_message.Message):
    __slots__ = ("data", "columns", "format", "encoding", "split", "validation_share", "mixture", "tokenizer", "added_tokens", "pad_token_id", "task", "max_length", "overlong", "layout", "isolate", "dense_mask", "position_offset", "batch_size", "padding_side", "pad_to_multiple_of", "shuffle", "seed", "shuffle_window", "repeat", "last_step", "on_error", "order", "ignore", "keep", "where", "transform", "loss_weight", "weight_by", "stages", "max_tokens", "exclude", "shift_labels", "align_examples", "flatten", "keys", "processor")
    class MixtureEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Source
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Source, _Mapping]] = ...) -> None: ...
    DATA_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    ENCODING_FIELD_NUMBER: _ClassVar[int]
    SPLIT_FIELD_NUMBER: _ClassVar[int]
    VALIDATION_SHARE_FIELD_NUMBER: _ClassVar[int]
    MIXTURE_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    ADDED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PAD_TOKEN_ID_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    MAX_LENGTH_FIELD_NUMBER: _ClassVar[int]
    OVERLONG_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    ISOLATE_FIELD_NUMBER: _ClassVar[int]
    DENSE_MASK_FIELD_NUMBER: _ClassVar[int]
    POSITION_OFFSET_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    PADDING_SIDE_FIELD_NUMBER: _ClassVar[int]
    PAD_TO_MULTIPLE_OF_FIELD_NUMBER: _ClassVar[int]
    SHUFFLE_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    SHUFFLE_WINDOW_FIELD_NUMBER: _ClassVar[int]
    REPEAT_FIELD_NUMBER: _ClassVar[int]
    LAST_STEP_FIELD_NUMBER: _ClassVar[int]
    ON_ERROR_FIELD_NUMBER: _ClassVar[int]
    ORDER_FIELD_NUMBER: _ClassVar[int]
    IGNORE_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    WHERE_FIELD_NUMBER: _ClassVar[int]
    TRANSFORM_FIELD_NUMBER: _ClassVar[int]
    LOSS_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_BY_FIELD_NUMBER: _ClassVar[int]
    STAGES_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    EXCLUDE_FIELD_NUMBER: _ClassVar[int]
    SHIFT_LABELS_FIELD_NUMBER: _ClassVar[int]
    ALIGN_EXAMPLES_FIELD_NUMBER: _ClassVar[int]
    FLATTEN_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    PROCESSOR_FIELD_NUMBER: _ClassVar[int]
    data: _containers.RepeatedScalarFieldContainer[str]
    columns: _struct_pb2.Struct
    format: str
    encoding: str
    split: str
    validation_share: float
    mixture: _containers.MessageMap[str, Source]
    tokenizer: str
    added_tokens: _containers.RepeatedScalarFieldContainer[str]
    pad_token_id: int
    task: Task
    max_length: int
    overlong: str
    layout: str
    isolate: bool
    dense_mask: str
    position_offset: int
    batch_size: int
    padding_side: str
    pad_to_multiple_of: int
    shuffle: bool
    seed: int
    shuffle_window: int
    repeat: bool
    last_step: str
    on_error: str
    order: str
    ignore: _containers.RepeatedScalarFieldContainer[str]
    keep: _containers.RepeatedScalarFieldContainer[str]
    where: str
    transform: Transform
    loss_weight: str
    weight_by: str
    stages: _containers.RepeatedCompositeFieldContainer[Stage]
    max_tokens: int
    exclude: _containers.RepeatedScalarFieldContainer[str]
    shift_labels: bool
    align_examples: int
    flatten: bool
    keys: str
    processor: _struct_pb2.Struct
    def __init__(self, data: _Optional[_Iterable[str]] = ..., columns: _Optional[_Union[_struct_pb2.Struct, _Mapping]] = ..., format: _Optional[str] = ..., encoding: _Optional[str] = ..., split: _Optional[str] = ..., validation_share: _Optional[float] = ..., mixture: _Optional[_Mapping[str, Source]] = ..., tokenizer: _Optional[str] = ..., added_tokens: _Optional[_Iterable[str]] = ..., pad_token_id: _Optional[int] = ..., task: _Optional[_Union[Task, _Mapping]] = ..., max_length: _Optional[int] = ..., overlong: _Optional[str] = ..., layout: _Optional[str] = ..., isolate: bool = ..., dense_mask: _Optional[str] = ..., position_offset: _Optional[int] = ..., batch_size: _Optional[int] = ..., padding_side: _Optional[str] = ..., pad_to_multiple_of: _Optional[int] = ..., shuffle: bool = ..., seed: _Optional[int] = ..., shuffle_window: _Optional[int] = ..., repeat: bool = ..., last_step: _Optional[str] = ..., on_error: _Optional[str] = ..., order: _Optional[str] = ..., ignore: _Optional[_Iterable[str]] = ..., keep: _Optional[_Iterable[str]] = ..., where: _Optional[str] = ..., transform: _Optional[_Union[Transform, _Mapping]] = ..., loss_weight: _Optional[str] = ..., weight_by: _Optional[str] = ..., stages: _Optional[_Iterable[_Union[Stage, _Mapping]]] = ..., max_tokens: _Optional[int] = ..., exclude: _Optional[_Iterable[str]] = ..., shift_labels: bool = ..., align_examples: _Optional[int] = ..., flatten: bool = ..., keys: _Optional[str] = ..., processor: _Optional[_Union[_struct_pb2.Struct, _Mapping]] = ...) -> None: ...

class Stage(_message.Message):
    __slots__ = ("after_tokens", "weights", "ramp_tokens")
    class WeightsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    AFTER_TOKENS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    RAMP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    after_tokens: int
    weights: _containers.ScalarMap[str, float]
    ramp_tokens: int
    def __init__(self, after_tokens: _Optional[int] = ..., weights: _Optional[_Mapping[str, float]] = ..., ramp_tokens: _Optional[int] = ...) -> None: ...

class Source(_message.Message):
    __slots__ = ("data", "columns", "format", "encoding", "split", "validation_share", "weight", "ignore", "keep", "where", "transform", "loss_weight", "epochs", "exclude")
    DATA_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    ENCODING_FIELD_NUMBER: _ClassVar[int]
    SPLIT_FIELD_NUMBER: _ClassVar[int]
    VALIDATION_SHARE_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    IGNORE_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    WHERE_FIELD_NUMBER: _ClassVar[int]
    TRANSFORM_FIELD_NUMBER: _ClassVar[int]
    LOSS_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    EPOCHS_FIELD_NUMBER: _ClassVar[int]
    EXCLUDE_FIELD_NUMBER: _ClassVar[int]
    data: _containers.RepeatedScalarFieldContainer[str]
    columns: _struct_pb2.Struct
    format: str
    encoding: str
    split: str
    validation_share: float
    weight: float
    ignore: _containers.RepeatedScalarFieldContainer[str]
    keep: _containers.RepeatedScalarFieldContainer[str]
    where: str
    transform: Transform
    loss_weight: str
    epochs: float
    exclude: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, data: _Optional[_Iterable[str]] = ..., columns: _Optional[_Union[_struct_pb2.Struct, _Mapping]] = ..., format: _Optional[str] = ..., encoding: _Optional[str] = ..., split: _Optional[str] = ..., validation_share: _Optional[float] = ..., weight: _Optional[float] = ..., ignore: _Optional[_Iterable[str]] = ..., keep: _Optional[_Iterable[str]] = ..., where: _Optional[str] = ..., transform: _Optional[_Union[Transform, _Mapping]] = ..., loss_weight: _Optional[str] = ..., epochs: _Optional[float] = ..., exclude: _Optional[_Iterable[str]] = ...) -> None: ...

class Transform(_message.Message):
    __slots__ = ("name", "options")
    NAME_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    name: str
    options: _struct_pb2.Struct
    def __init__(self, name: _Optional[str] = ..., options: _Optional[_Union[_struct_pb2.Struct, _Mapping]] = ...) -> None: ...

class Task(_message.Message):
    __slots__ = ("name", "options")
    NAME_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    name: str
    options: _struct_pb2.Struct
    def __init__(self, name: _Optional[str] = ..., options: _Optional[_Union[_struct_pb2.Struct, _Mapping]] = ...) -> None: ...
