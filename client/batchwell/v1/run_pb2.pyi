from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Run(_message.Message):
    __slots__ = ("steps", "tensors", "origins", "references", "counters", "last", "model_shifts", "images")
    class CountersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    STEPS_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    ORIGINS_FIELD_NUMBER: _ClassVar[int]
    REFERENCES_FIELD_NUMBER: _ClassVar[int]
    COUNTERS_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    MODEL_SHIFTS_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    steps: _containers.RepeatedCompositeFieldContainer[Step]
    tensors: _containers.RepeatedCompositeFieldContainer[Tensor]
    origins: Origins
    references: _containers.RepeatedScalarFieldContainer[str]
    counters: _containers.ScalarMap[str, int]
    last: bool
    model_shifts: bool
    images: _containers.RepeatedCompositeFieldContainer[ImagePlace]
    def __init__(self, steps: _Optional[_Iterable[_Union[Step, _Mapping]]] = ..., tensors: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., origins: _Optional[_Union[Origins, _Mapping]] = ..., references: _Optional[_Iterable[str]] = ..., counters: _Optional[_Mapping[str, int]] = ..., last: bool = ..., model_shifts: bool = ..., images: _Optional[_Iterable[_Union[ImagePlace, _Mapping]]] = ...) -> None: ...

class ImagePlace(_message.Message):
    __slots__ = ("row", "start", "end", "width", "height", "units")
    ROW_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    HEIGHT_FIELD_NUMBER: _ClassVar[int]
    UNITS_FIELD_NUMBER: _ClassVar[int]
    row: int
    start: int
    end: int
    width: int
    height: int
    units: int
    def __init__(self, row: _Optional[int] = ..., start: _Optional[int] = ..., end: _Optional[int] = ..., width: _Optional[int] = ..., height: _Optional[int] = ..., units: _Optional[int] = ...) -> None: ...

class Step(_message.Message):
    __slots__ = ("epoch", "number", "tokens", "loss_tokens", "records", "position", "rows", "filler_rows", "counters", "firsts", "loss_weight_sum", "loss_weights", "accounts", "real_rows", "image_tokens")
    class CountersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class FirstsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOSS_TOKENS_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    FILLER_ROWS_FIELD_NUMBER: _ClassVar[int]
    COUNTERS_FIELD_NUMBER: _ClassVar[int]
    FIRSTS_FIELD_NUMBER: _ClassVar[int]
    LOSS_WEIGHT_SUM_FIELD_NUMBER: _ClassVar[int]
    LOSS_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    ACCOUNTS_FIELD_NUMBER: _ClassVar[int]
    REAL_ROWS_FIELD_NUMBER: _ClassVar[int]
    IMAGE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    number: int
    tokens: int
    loss_tokens: int
    records: int
    position: bytes
    rows: int
    filler_rows: int
    counters: _containers.ScalarMap[str, int]
    firsts: _containers.ScalarMap[str, str]
    loss_weight_sum: float
    loss_weights: Floats
    accounts: Accounts
    real_rows: int
    image_tokens: int
    def __init__(self, epoch: _Optional[int] = ..., number: _Optional[int] = ..., tokens: _Optional[int] = ..., loss_tokens: _Optional[int] = ..., records: _Optional[int] = ..., position: _Optional[bytes] = ..., rows: _Optional[int] = ..., filler_rows: _Optional[int] = ..., counters: _Optional[_Mapping[str, int]] = ..., firsts: _Optional[_Mapping[str, str]] = ..., loss_weight_sum: _Optional[float] = ..., loss_weights: _Optional[_Union[Floats, _Mapping]] = ..., accounts: _Optional[_Union[Accounts, _Mapping]] = ..., real_rows: _Optional[int] = ..., image_tokens: _Optional[int] = ...) -> None: ...

class Accounts(_message.Message):
    __slots__ = ("tokens", "examples", "passes")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    EXAMPLES_FIELD_NUMBER: _ClassVar[int]
    PASSES_FIELD_NUMBER: _ClassVar[int]
    tokens: _containers.RepeatedScalarFieldContainer[int]
    examples: _containers.RepeatedScalarFieldContainer[int]
    passes: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, tokens: _Optional[_Iterable[int]] = ..., examples: _Optional[_Iterable[int]] = ..., passes: _Optional[_Iterable[float]] = ...) -> None: ...

class Origins(_message.Message):
    __slots__ = ("files", "row_examples", "file_indices", "records", "lengths", "starts", "column_names", "columns")
    FILES_FIELD_NUMBER: _ClassVar[int]
    ROW_EXAMPLES_FIELD_NUMBER: _ClassVar[int]
    FILE_INDICES_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    STARTS_FIELD_NUMBER: _ClassVar[int]
    COLUMN_NAMES_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    files: _containers.RepeatedCompositeFieldContainer[File]
    row_examples: Integers
    file_indices: Integers
    records: Integers
    lengths: Integers
    starts: Integers
    column_names: _containers.RepeatedScalarFieldContainer[str]
    columns: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, files: _Optional[_Iterable[_Union[File, _Mapping]]] = ..., row_examples: _Optional[_Union[Integers, _Mapping]] = ..., file_indices: _Optional[_Union[Integers, _Mapping]] = ..., records: _Optional[_Union[Integers, _Mapping]] = ..., lengths: _Optional[_Union[Integers, _Mapping]] = ..., starts: _Optional[_Union[Integers, _Mapping]] = ..., column_names: _Optional[_Iterable[str]] = ..., columns: _Optional[_Iterable[bytes]] = ...) -> None: ...

class File(_message.Message):
    __slots__ = ("source", "name")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    source: str
    name: str
    def __init__(self, source: _Optional[str] = ..., name: _Optional[str] = ...) -> None: ...

class Tensor(_message.Message):
    __slots__ = ("name", "dtype", "dimensions", "shapes", "integers", "ramps", "scatter", "selection", "intervals", "same_as", "floats", "pixels", "absent")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    DIMENSIONS_FIELD_NUMBER: _ClassVar[int]
    SHAPES_FIELD_NUMBER: _ClassVar[int]
    INTEGERS_FIELD_NUMBER: _ClassVar[int]
    RAMPS_FIELD_NUMBER: _ClassVar[int]
    SCATTER_FIELD_NUMBER: _ClassVar[int]
    SELECTION_FIELD_NUMBER: _ClassVar[int]
    INTERVALS_FIELD_NUMBER: _ClassVar[int]
    SAME_AS_FIELD_NUMBER: _ClassVar[int]
    FLOATS_FIELD_NUMBER: _ClassVar[int]
    PIXELS_FIELD_NUMBER: _ClassVar[int]
    ABSENT_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: str
    dimensions: int
    shapes: Integers
    integers: Integers
    ramps: Ramps
    scatter: Scatter
    selection: Selection
    intervals: Intervals
    same_as: str
    floats: Floats
    pixels: Pixels
    absent: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[str] = ..., dimensions: _Optional[int] = ..., shapes: _Optional[_Union[Integers, _Mapping]] = ..., integers: _Optional[_Union[Integers, _Mapping]] = ..., ramps: _Optional[_Union[Ramps, _Mapping]] = ..., scatter: _Optional[_Union[Scatter, _Mapping]] = ..., selection: _Optional[_Union[Selection, _Mapping]] = ..., intervals: _Optional[_Union[Intervals, _Mapping]] = ..., same_as: _Optional[str] = ..., floats: _Optional[_Union[Floats, _Mapping]] = ..., pixels: _Optional[_Union[Pixels, _Mapping]] = ..., absent: _Optional[_Iterable[int]] = ...) -> None: ...

class Pixels(_message.Message):
    __slots__ = ("table", "unit_size", "units", "frames")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    UNIT_SIZE_FIELD_NUMBER: _ClassVar[int]
    UNITS_FIELD_NUMBER: _ClassVar[int]
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    table: Floats
    unit_size: int
    units: Integers
    frames: int
    def __init__(self, table: _Optional[_Union[Floats, _Mapping]] = ..., unit_size: _Optional[int] = ..., units: _Optional[_Union[Integers, _Mapping]] = ..., frames: _Optional[int] = ...) -> None: ...

class Floats(_message.Message):
    __slots__ = ("data", "repeats")
    DATA_FIELD_NUMBER: _ClassVar[int]
    REPEATS_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    repeats: Integers
    def __init__(self, data: _Optional[bytes] = ..., repeats: _Optional[_Union[Integers, _Mapping]] = ...) -> None: ...

class Integers(_message.Message):
    __slots__ = ("width", "data")
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    width: int
    data: bytes
    def __init__(self, width: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class Ramps(_message.Message):
    __slots__ = ("lengths", "firsts", "slopes")
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    FIRSTS_FIELD_NUMBER: _ClassVar[int]
    SLOPES_FIELD_NUMBER: _ClassVar[int]
    lengths: Integers
    firsts: Integers
    slopes: Integers
    def __init__(self, lengths: _Optional[_Union[Integers, _Mapping]] = ..., firsts: _Optional[_Union[Integers, _Mapping]] = ..., slopes: _Optional[_Union[Integers, _Mapping]] = ...) -> None: ...

class Scatter(_message.Message):
    __slots__ = ("lengths", "values", "fill")
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    FILL_FIELD_NUMBER: _ClassVar[int]
    lengths: Integers
    values: Integers
    fill: int
    def __init__(self, lengths: _Optional[_Union[Integers, _Mapping]] = ..., values: _Optional[_Union[Integers, _Mapping]] = ..., fill: _Optional[int] = ...) -> None: ...

class Selection(_message.Message):
    __slots__ = ("lengths", "tensor", "fill")
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    FILL_FIELD_NUMBER: _ClassVar[int]
    lengths: Integers
    tensor: str
    fill: int
    def __init__(self, lengths: _Optional[_Union[Integers, _Mapping]] = ..., tensor: _Optional[str] = ..., fill: _Optional[int] = ...) -> None: ...

class Intervals(_message.Message):
    __slots__ = ("firsts", "stops")
    FIRSTS_FIELD_NUMBER: _ClassVar[int]
    STOPS_FIELD_NUMBER: _ClassVar[int]
    firsts: Ramps
    stops: Ramps
    def __init__(self, firsts: _Optional[_Union[Ramps, _Mapping]] = ..., stops: _Optional[_Union[Ramps, _Mapping]] = ...) -> None: ...
