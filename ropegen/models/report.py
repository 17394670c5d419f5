"""What `add` says of a reading: where its values came from, and how the ports differ."""

from collections.abc import Iterator
from contextlib import suppress

from ropegen.models.checkpoint import Checkpoint, LayerGroup
from ropegen.models.quiet import quietly
from ropegen.ports.comparing import differences
from ropegen.ports.libraries import LIBRARIES, NotBuilt, title
from ropegen.ports.reader import read_port


def origin_lines(group: LayerGroup, checkpoint: Checkpoint) -> Iterator[str]:
    stated, defaults = [], []
    for name, origin in group.origins.items():
        if not origin.is_default:
            stated.append(f"{name} ({origin.key})")
        elif name != "scaling" or group.spec.scaling:
            defaults.append(name)
    if stated:
        yield f"stated: {', '.join(stated)}"
    if defaults:
        yield f"defaults of {checkpoint.library or 'ropegen'}: {', '.join(defaults)}"
    if 0 < len(group.layers) < (checkpoint.layer_count or 0):
        yield f"for layers {', '.join(map(str, group.layers))}"
    if group.softmax_factor != 1:
        yield f"the model must also multiply its softmax scale by {group.softmax_factor:.6g}"


def port_notes(checkpoint: Checkpoint) -> Iterator[str]:
    """How the first port that builds the model differs from the reading, in each group."""
    max_len = max(group.spec.max_len for group in checkpoint.groups.values())
    for library in LIBRARIES:
        with quietly(), suppress(NotBuilt):
            paths: dict[str, str] = {}
            for layer in read_port(library, checkpoint.source.keys, max_len).layers:
                if group := checkpoint.group_of(layer.index or 0):
                    found = "; ".join(map(str, differences(layer.rotation, group.spec)))
                    paths.setdefault(found, layer.path)
            break
    else:
        return
    for found, path in paths.items():
        if found:
            yield f"{title(library)} rotates differently at {path}: {found}"
