"""Refuse specs that torch's context parallelism, as accelerate and Trainer set it up, would get wrong.

Context parallelism cuts each row into pieces, and replaces every attention mask with a causal one over the
whole row.
"""

from batchwell._ranks.ranks import accelerate_state
from batchwell.errors import SpecError
from batchwell.v1.spec_pb2 import Spec

DROPS_MASK = "Context parallelism replaces the attention mask with a causal one over the whole row"


def refuse_lost_masks(spec: Spec) -> None:
    """Does nothing unless this process's accelerate has context parallelism on."""
    if not getattr(accelerate_state().get("parallelism_config"), "cp_enabled", False):
        return
    if spec.HasField("processor"):
        raise SpecError(
            "Context parallelism would cut rows inside their images. Train on images without cp_size."
        )
    if spec.layout in ("pack", "concat") and (spec.isolate or not spec.HasField("isolate")):
        raise SpecError(
            f'{DROPS_MASK}, so the examples of layout="{spec.layout}" would see each other. '
            'Pass layout="bucket", or isolate=False if they may.'
        )
    if spec.flatten:
        raise SpecError(
            f"{DROPS_MASK}, so the examples of a flat row would see each other. Leave out flatten."
        )
    if spec.padding_side == "left":
        raise SpecError(f"{DROPS_MASK}, so tokens would attend to left padding. Leave out padding_side.")
    if spec.dense_mask:
        raise SpecError(f"{DROPS_MASK}. Leave out dense_mask.")
