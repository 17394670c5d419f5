"""What patched mlx-lm models would ask of a GPU, read from their graphs."""

import contextlib
import functools
import sys
from unittest import mock

import mlx.core as mx
import pytest
from mlx import nn
from mlx_lm.models import cache as caches
from support import ROOT

import ropegen
from ropegen.bench.copies import graph_of, hidden_copies
from ropegen.config.spec import Spec
from ropegen.verify.cases import cases
from ropegen.verify.host.dispatch import launches, with_metal_graphs
from ropegen.verify.host.emulator import uncompiled

sys.path.append(str(ROOT / "tests" / "patching"))
from tiny_lm import rotating_types, tiny_model
