"""Every family of transformers' models, at a tiny size, against its eager self."""

import ast
import inspect
import random
from pathlib import Path

import pytest
from attentions import QUIET, surroundings as surroundings

import tilewright as tw
from tilewright import ops
from tilewright.models.attention_backend import transformers_attention

transformers = pytest.importorskip("transformers")

from like_eager import differences, reference  # noqa: E402
from tiny_models import NotTiny, built, families  # noqa: E402

pytestmark = [QUIET, pytest.mark.filterwarnings("ignore:.*attention code of its own")]
FAULTS = {
    "bloom": "a decoder with attention code of its own",
    "roformer": "an encoder with attention code of its own",
    "gptj": "a table of layer classes",
    "falcon": "such a table, in a model that supports sdpa",
    "splinter": "layers with no causal flag",
    "aimv2": "a causal mask for layers flagged as not causal",
    "phi4_multimodal_vision": "layers flagged as causal that see everything",
    "doge": "layers that change the mask",
    "hy_v4": "sinks, and a list of keys for each query",
    "gemma4": "heads of size 512",
}
SAMPLE = [*FAULTS, *random.Random(0).sample(families(), 4)]


@pytest.fixture(autouse=True)
def registered_and_offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # some default configs fetch a part
    ops.register_with_transformers()


@pytest.mark.parametrize(
    "family", [pytest.param(each, marks=[] if each in SAMPLE else pytest.mark.exhaustive) for each in families()]
)
@pytest.mark.thinned
def test_a_family_is_like_eager(family):
    try:
        kind, config, weights, trials = reference(family)
    except NotTiny as reason:
        assert family not in FAULTS
        pytest.skip(f"no tiny eager model runs: {reason}")
    model = built(kind, config, "tilewright")
    with tw.simulate("sm_90", check=False):
        assert differences(model, weights, trials) == {}


@pytest.mark.exhaustive
def test_no_model_passes_a_keyword_that_is_ignored_and_matters():
    harmless = {"max_length_q", "max_length_k", "position_ids", "deterministic", "output_attentions", None}
    passed = set()
    for source in Path(transformers.__file__).parent.glob("models/*/modeling_*.py"):
        for node in ast.walk(ast.parse(source.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "attention_interface":
                passed |= {keyword.arg for keyword in node.keywords}
    assert "softcap" in passed
    assert passed - harmless <= inspect.signature(transformers_attention).parameters.keys()
