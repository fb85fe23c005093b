from batchwell.v1 import run_pb2 as _run_pb2
from batchwell.v1 import spec_pb2 as _spec_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ResolveRequest(_message.Message):
    __slots__ = ("spec", "resume")
    SPEC_FIELD_NUMBER: _ClassVar[int]
    RESUME_FIELD_NUMBER: _ClassVar[int]
    spec: _spec_pb2.Spec
    resume: Resume
    def __init__(self, spec: _Optional[_Union[_spec_pb2.Spec, _Mapping]] = ..., resume: _Optional[_Union[Resume, _Mapping]] = ...) -> None: ...

class Resume(_message.Message):
    __slots__ = ("fingerprint", "position", "allow_changes", "allow", "step", "epoch")
    class FingerprintEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    ALLOW_CHANGES_FIELD_NUMBER: _ClassVar[int]
    ALLOW_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    fingerprint: _containers.ScalarMap[str, str]
    position: bytes
    allow_changes: bool
    allow: _containers.RepeatedScalarFieldContainer[str]
    step: int
    epoch: int
    def __init__(self, fingerprint: _Optional[_Mapping[str, str]] = ..., position: _Optional[bytes] = ..., allow_changes: bool = ..., allow: _Optional[_Iterable[str]] = ..., step: _Optional[int] = ..., epoch: _Optional[int] = ...) -> None: ...

class ResolveResponse(_message.Message):
    __slots__ = ("resolution", "position", "warnings", "place")
    RESOLUTION_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    PLACE_FIELD_NUMBER: _ClassVar[int]
    resolution: Resolution
    position: bytes
    warnings: _containers.RepeatedScalarFieldContainer[str]
    place: Place
    def __init__(self, resolution: _Optional[_Union[Resolution, _Mapping]] = ..., position: _Optional[bytes] = ..., warnings: _Optional[_Iterable[str]] = ..., place: _Optional[_Union[Place, _Mapping]] = ...) -> None: ...

class Place(_message.Message):
    __slots__ = ("epoch", "step", "position", "accounts")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    ACCOUNTS_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    step: int
    position: bytes
    accounts: _run_pb2.Accounts
    def __init__(self, epoch: _Optional[int] = ..., step: _Optional[int] = ..., position: _Optional[bytes] = ..., accounts: _Optional[_Union[_run_pb2.Accounts, _Mapping]] = ...) -> None: ...

class SeekRequest(_message.Message):
    __slots__ = ("start", "step")
    START_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    start: StreamBatchesRequest
    step: int
    def __init__(self, start: _Optional[_Union[StreamBatchesRequest, _Mapping]] = ..., step: _Optional[int] = ...) -> None: ...

class SeekResponse(_message.Message):
    __slots__ = ("resolution", "place")
    RESOLUTION_FIELD_NUMBER: _ClassVar[int]
    PLACE_FIELD_NUMBER: _ClassVar[int]
    resolution: Resolution
    place: Place
    def __init__(self, resolution: _Optional[_Union[Resolution, _Mapping]] = ..., place: _Optional[_Union[Place, _Mapping]] = ...) -> None: ...

class Resolution(_message.Message):
    __slots__ = ("fingerprint", "vocab_size", "files", "bytes", "sources", "skipped_files", "label_names", "problem_type")
    class FingerprintEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_FILES_FIELD_NUMBER: _ClassVar[int]
    LABEL_NAMES_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_TYPE_FIELD_NUMBER: _ClassVar[int]
    fingerprint: _containers.ScalarMap[str, str]
    vocab_size: int
    files: int
    bytes: int
    sources: _containers.RepeatedScalarFieldContainer[str]
    skipped_files: _containers.RepeatedScalarFieldContainer[str]
    label_names: _containers.RepeatedScalarFieldContainer[str]
    problem_type: str
    def __init__(self, fingerprint: _Optional[_Mapping[str, str]] = ..., vocab_size: _Optional[int] = ..., files: _Optional[int] = ..., bytes: _Optional[int] = ..., sources: _Optional[_Iterable[str]] = ..., skipped_files: _Optional[_Iterable[str]] = ..., label_names: _Optional[_Iterable[str]] = ..., problem_type: _Optional[str] = ...) -> None: ...

class StreamBatchesRequest(_message.Message):
    __slots__ = ("spec", "fingerprint", "rank", "world_size", "epoch", "position", "report_waits")
    class FingerprintEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    SPEC_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    REPORT_WAITS_FIELD_NUMBER: _ClassVar[int]
    spec: _spec_pb2.Spec
    fingerprint: _containers.ScalarMap[str, str]
    rank: int
    world_size: int
    epoch: int
    position: bytes
    report_waits: bool
    def __init__(self, spec: _Optional[_Union[_spec_pb2.Spec, _Mapping]] = ..., fingerprint: _Optional[_Mapping[str, str]] = ..., rank: _Optional[int] = ..., world_size: _Optional[int] = ..., epoch: _Optional[int] = ..., position: _Optional[bytes] = ..., report_waits: bool = ...) -> None: ...

class StreamBatchesResponse(_message.Message):
    __slots__ = ("resolution", "run", "indexing", "warning", "waiting_for", "pixel_piece")
    RESOLUTION_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    INDEXING_FIELD_NUMBER: _ClassVar[int]
    WARNING_FIELD_NUMBER: _ClassVar[int]
    WAITING_FOR_FIELD_NUMBER: _ClassVar[int]
    PIXEL_PIECE_FIELD_NUMBER: _ClassVar[int]
    resolution: Resolution
    run: _run_pb2.Run
    indexing: Indexing
    warning: str
    waiting_for: str
    pixel_piece: PixelPiece
    def __init__(self, resolution: _Optional[_Union[Resolution, _Mapping]] = ..., run: _Optional[_Union[_run_pb2.Run, _Mapping]] = ..., indexing: _Optional[_Union[Indexing, _Mapping]] = ..., warning: _Optional[str] = ..., waiting_for: _Optional[str] = ..., pixel_piece: _Optional[_Union[PixelPiece, _Mapping]] = ...) -> None: ...

class PixelPiece(_message.Message):
    __slots__ = ("total", "offset", "data")
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    total: int
    offset: int
    data: bytes
    def __init__(self, total: _Optional[int] = ..., offset: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class Indexing(_message.Message):
    __slots__ = ("progress",)
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    progress: float
    def __init__(self, progress: _Optional[float] = ...) -> None: ...

class SurveyRequest(_message.Message):
    __slots__ = ("spec", "world_size", "epoch", "compare_layouts", "totals_only", "sample_tokens", "fingerprint")
    class FingerprintEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    SPEC_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    COMPARE_LAYOUTS_FIELD_NUMBER: _ClassVar[int]
    TOTALS_ONLY_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    spec: _spec_pb2.Spec
    world_size: int
    epoch: int
    compare_layouts: bool
    totals_only: bool
    sample_tokens: int
    fingerprint: _containers.ScalarMap[str, str]
    def __init__(self, spec: _Optional[_Union[_spec_pb2.Spec, _Mapping]] = ..., world_size: _Optional[int] = ..., epoch: _Optional[int] = ..., compare_layouts: bool = ..., totals_only: bool = ..., sample_tokens: _Optional[int] = ..., fingerprint: _Optional[_Mapping[str, str]] = ...) -> None: ...

class SurveyResponse(_message.Message):
    __slots__ = ("progress", "counters", "examples", "tokens", "loss_tokens", "lengths", "layouts", "cache_bytes", "cache_capacity", "steps", "cache_failed", "firsts", "sources")
    class CountersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class LengthsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    class LayoutsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: LayoutTotals
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[LayoutTotals, _Mapping]] = ...) -> None: ...
    class FirstsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class SourcesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: SourceTotals
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[SourceTotals, _Mapping]] = ...) -> None: ...
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    COUNTERS_FIELD_NUMBER: _ClassVar[int]
    EXAMPLES_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOSS_TOKENS_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    LAYOUTS_FIELD_NUMBER: _ClassVar[int]
    CACHE_BYTES_FIELD_NUMBER: _ClassVar[int]
    CACHE_CAPACITY_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    CACHE_FAILED_FIELD_NUMBER: _ClassVar[int]
    FIRSTS_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    progress: float
    counters: _containers.ScalarMap[str, int]
    examples: int
    tokens: int
    loss_tokens: int
    lengths: _containers.ScalarMap[int, int]
    layouts: _containers.MessageMap[str, LayoutTotals]
    cache_bytes: int
    cache_capacity: int
    steps: int
    cache_failed: bool
    firsts: _containers.ScalarMap[str, str]
    sources: _containers.MessageMap[str, SourceTotals]
    def __init__(self, progress: _Optional[float] = ..., counters: _Optional[_Mapping[str, int]] = ..., examples: _Optional[int] = ..., tokens: _Optional[int] = ..., loss_tokens: _Optional[int] = ..., lengths: _Optional[_Mapping[int, int]] = ..., layouts: _Optional[_Mapping[str, LayoutTotals]] = ..., cache_bytes: _Optional[int] = ..., cache_capacity: _Optional[int] = ..., steps: _Optional[int] = ..., cache_failed: bool = ..., firsts: _Optional[_Mapping[str, str]] = ..., sources: _Optional[_Mapping[str, SourceTotals]] = ...) -> None: ...

class SourceTotals(_message.Message):
    __slots__ = ("tokens", "examples", "rows", "passes", "is_sample")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    EXAMPLES_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    PASSES_FIELD_NUMBER: _ClassVar[int]
    IS_SAMPLE_FIELD_NUMBER: _ClassVar[int]
    tokens: int
    examples: int
    rows: int
    passes: float
    is_sample: bool
    def __init__(self, tokens: _Optional[int] = ..., examples: _Optional[int] = ..., rows: _Optional[int] = ..., passes: _Optional[float] = ..., is_sample: bool = ...) -> None: ...

class LayoutTotals(_message.Message):
    __slots__ = ("steps", "tokens", "slots")
    STEPS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    steps: int
    tokens: int
    slots: int
    def __init__(self, steps: _Optional[int] = ..., tokens: _Optional[int] = ..., slots: _Optional[int] = ...) -> None: ...

class DecodeRequest(_message.Message):
    __slots__ = ("spec", "ids", "records", "epoch", "position", "with_tokenizer")
    SPEC_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    WITH_TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    spec: _spec_pb2.Spec
    ids: _containers.RepeatedScalarFieldContainer[int]
    records: _containers.RepeatedCompositeFieldContainer[Record]
    epoch: int
    position: bytes
    with_tokenizer: bool
    def __init__(self, spec: _Optional[_Union[_spec_pb2.Spec, _Mapping]] = ..., ids: _Optional[_Iterable[int]] = ..., records: _Optional[_Iterable[_Union[Record, _Mapping]]] = ..., epoch: _Optional[int] = ..., position: _Optional[bytes] = ..., with_tokenizer: bool = ...) -> None: ...

class Record(_message.Message):
    __slots__ = ("source", "file", "record")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    RECORD_FIELD_NUMBER: _ClassVar[int]
    source: str
    file: str
    record: int
    def __init__(self, source: _Optional[str] = ..., file: _Optional[str] = ..., record: _Optional[int] = ...) -> None: ...

class Notes(_message.Message):
    __slots__ = ("names",)
    NAMES_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, names: _Optional[_Iterable[str]] = ...) -> None: ...

class DecodeResponse(_message.Message):
    __slots__ = ("tokens", "decoder", "model_shifts", "separate_labels", "left_padding", "notes", "tokenizer", "label_names")
    class TokensEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: Token
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[Token, _Mapping]] = ...) -> None: ...
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    DECODER_FIELD_NUMBER: _ClassVar[int]
    MODEL_SHIFTS_FIELD_NUMBER: _ClassVar[int]
    SEPARATE_LABELS_FIELD_NUMBER: _ClassVar[int]
    LEFT_PADDING_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    LABEL_NAMES_FIELD_NUMBER: _ClassVar[int]
    tokens: _containers.MessageMap[int, Token]
    decoder: bool
    model_shifts: bool
    separate_labels: bool
    left_padding: bool
    notes: _containers.RepeatedCompositeFieldContainer[Notes]
    tokenizer: TokenizerFacts
    label_names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, tokens: _Optional[_Mapping[int, Token]] = ..., decoder: bool = ..., model_shifts: bool = ..., separate_labels: bool = ..., left_padding: bool = ..., notes: _Optional[_Iterable[_Union[Notes, _Mapping]]] = ..., tokenizer: _Optional[_Union[TokenizerFacts, _Mapping]] = ..., label_names: _Optional[_Iterable[str]] = ...) -> None: ...

class TokenizerFacts(_message.Message):
    __slots__ = ("tokens", "added_tokens", "samples", "chat_templates")
    class ChatTemplatesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    ADDED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    CHAT_TEMPLATES_FIELD_NUMBER: _ClassVar[int]
    tokens: _containers.RepeatedScalarFieldContainer[str]
    added_tokens: _containers.RepeatedScalarFieldContainer[str]
    samples: _containers.RepeatedCompositeFieldContainer[EncodedText]
    chat_templates: _containers.ScalarMap[str, str]
    def __init__(self, tokens: _Optional[_Iterable[str]] = ..., added_tokens: _Optional[_Iterable[str]] = ..., samples: _Optional[_Iterable[_Union[EncodedText, _Mapping]]] = ..., chat_templates: _Optional[_Mapping[str, str]] = ...) -> None: ...

class EncodedText(_message.Message):
    __slots__ = ("text", "ids")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    text: str
    ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, text: _Optional[str] = ..., ids: _Optional[_Iterable[int]] = ...) -> None: ...

class Token(_message.Message):
    __slots__ = ("text", "special", "mask")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    SPECIAL_FIELD_NUMBER: _ClassVar[int]
    MASK_FIELD_NUMBER: _ClassVar[int]
    text: bytes
    special: bool
    mask: bool
    def __init__(self, text: _Optional[bytes] = ..., special: bool = ..., mask: bool = ...) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StatusResponse(_message.Message):
    __slots__ = ("ready", "workers", "queued_calls", "problems", "jobs")
    READY_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    QUEUED_CALLS_FIELD_NUMBER: _ClassVar[int]
    PROBLEMS_FIELD_NUMBER: _ClassVar[int]
    JOBS_FIELD_NUMBER: _ClassVar[int]
    ready: bool
    workers: int
    queued_calls: int
    problems: _containers.RepeatedScalarFieldContainer[str]
    jobs: _containers.RepeatedCompositeFieldContainer[JobStatus]
    def __init__(self, ready: bool = ..., workers: _Optional[int] = ..., queued_calls: _Optional[int] = ..., problems: _Optional[_Iterable[str]] = ..., jobs: _Optional[_Iterable[_Union[JobStatus, _Mapping]]] = ...) -> None: ...

class JobStatus(_message.Message):
    __slots__ = ("id", "task", "sources", "files", "world_size", "ranks")
    ID_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    id: str
    task: str
    sources: _containers.RepeatedScalarFieldContainer[str]
    files: int
    world_size: int
    ranks: _containers.RepeatedCompositeFieldContainer[RankStatus]
    def __init__(self, id: _Optional[str] = ..., task: _Optional[str] = ..., sources: _Optional[_Iterable[str]] = ..., files: _Optional[int] = ..., world_size: _Optional[int] = ..., ranks: _Optional[_Iterable[_Union[RankStatus, _Mapping]]] = ...) -> None: ...

class RankStatus(_message.Message):
    __slots__ = ("rank", "step", "waiting_seconds", "waiting_for")
    RANK_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    WAITING_SECONDS_FIELD_NUMBER: _ClassVar[int]
    WAITING_FOR_FIELD_NUMBER: _ClassVar[int]
    rank: int
    step: int
    waiting_seconds: float
    waiting_for: str
    def __init__(self, rank: _Optional[int] = ..., step: _Optional[int] = ..., waiting_seconds: _Optional[float] = ..., waiting_for: _Optional[str] = ...) -> None: ...
