"""Tasks turn records into examples, and rows into tensors.

To add a task, write one file and add one line to this table.
"""

from typing import Any

from batchwell_server.core.spec import Spec, check_choice
from batchwell_server.tasks.causal import Causal
from batchwell_server.tasks.classification import Classification
from batchwell_server.tasks.embedding import Embedding
from batchwell_server.tasks.glm import Glm
from batchwell_server.tasks.glm_infill import GlmInfill
from batchwell_server.tasks.kto import Kto
from batchwell_server.tasks.mlm import Mlm
from batchwell_server.tasks.preference import Preference
from batchwell_server.tasks.prefix_lm import PrefixLm
from batchwell_server.tasks.seq2seq import Seq2Seq
from batchwell_server.tasks.sft import Sft
from batchwell_server.tasks.span_corruption import SpanCorruption
from batchwell_server.tasks.task import Task
from batchwell_server.tasks.token_classification import TokenClassification
from batchwell_server.tokenizer.vocabulary import Vocabulary

TASKS: dict[str, type[Task[Any]]] = {
    "causal": Causal,
    "sft": Sft,
    "glm": Glm,
    "glm_infill": GlmInfill,
    "prefix_lm": PrefixLm,
    "mlm": Mlm,
    "seq2seq": Seq2Seq,
    "span_corruption": SpanCorruption,
    "preference": Preference,
    "kto": Kto,
    "classification": Classification,
    "token_classification": TokenClassification,
    "embedding": Embedding,
}


def make_task(spec: Spec, vocabulary: Vocabulary) -> Task[Any]:
    check_choice("task", spec.task, TASKS)
    return TASKS[spec.task](spec, vocabulary)
