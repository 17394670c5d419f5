"""The forms of call that can be verified apart, so that no other is compiled."""

import itertools
from typing import Literal, NamedTuple, get_args

Place = Literal["offset", "positions", "tables"]


class Form(NamedTuple):
    # Where cos and sin come from.
    place: Place
    has_norm: bool


EVERY_FORM = tuple(
    itertools.starmap(Form, itertools.product(get_args(Place), (False, True)))
)
