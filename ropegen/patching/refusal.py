"""The one way in which the pass declines."""


class LeftAlone(Exception):
    """Why a part of a model stays as it is, in words for the report."""
