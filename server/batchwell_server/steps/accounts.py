"""Report to the client how much each source has delivered at a position."""

from batchwell.v1.run_pb2 import Accounts
from batchwell.v1.service_pb2 import Place
from batchwell_server.core.spec import Spec
from batchwell_server.orders.passes import sample_of
from batchwell_server.steps.position import Position, dump_position


def write_accounts(accounts: Accounts, position: Position, spec: Spec) -> None:
    """Writes nothing for the legacy order, whose positions don't hold these totals."""
    if not spec.is_legacy:
        for cursor, source in zip(position.cursors, spec.sources, strict=True):
            accounts.tokens.append(cursor.tokens)
            accounts.examples.append(cursor.examples)
            accounts.passes.append(cursor.passes + cursor.reached * sample_of(cursor.epoch, source.epochs))


def place_of(position: Position, spec: Spec) -> Place:
    epoch = position.epoch(spec.has_epochs)
    place = Place(epoch=epoch, step=position.step, position=dump_position(position, spec))
    write_accounts(place.accounts, position, spec)
    return place
