from typing import get_args

from admitq.events.effects import EFFECTS
from admitq.events.evolve import _HANDLERS
from admitq.events.schema import Event


def test_every_type_of_event_has_a_row_of_effects_and_a_handler():
    assert EFFECTS.keys() == _HANDLERS.keys() == set(get_args(Event))
