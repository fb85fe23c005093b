"""What each source has given, as a position tells it to the client."""

from batchwell.v1.run_pb2 import Accounts
from batchwell.v1.service_pb2 import Place
from batchwell_server.core.spec import Spec
from batchwell_server.orders.passes import sample_of
from batchwell_server.steps.position import Position, dump_position


def accounts_of(position: Position, spec: Spec) -> Accounts | None:
    """None for the legacy order, whose positions have no room for them."""
    if spec.is_legacy:
        return None
    cursors = position.cursors
    return Accounts(
        tokens=[cursor.tokens for cursor in cursors],
        examples=[cursor.examples for cursor in cursors],
        passes=[
            cursor.passes + cursor.reached * sample_of(cursor.epoch, source.epochs)
            for cursor, source in zip(cursors, spec.sources, strict=True)
        ],
    )


def place_of(position: Position, spec: Spec) -> Place:
    return Place(
        epoch=position.epoch(spec.has_epochs),
        step=position.step,
        position=dump_position(position, spec),
        accounts=accounts_of(position, spec),
    )
