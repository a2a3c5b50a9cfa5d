"""Tests with KerasHub's own backbones, tasks and preprocessors."""

import keras
import numpy as np
import pytest
from helpers import assert_same, draw_normal, make_cross_entropy
from keras import layers

import keras_init_plus as kip
from keras_init_plus.state.provenance import has_explicit_random_initializers

hub = pytest.importorskip("keras_hub", exc_type=ImportError)
pytestmark = pytest.mark.filterwarnings("ignore:Layer .*mask", "ignore:`build\\(\\)` was called")

TOKENS = np.random.default_rng(0).integers(1, 32, (8, 7)).astype("int32")
X, Y = {"token_ids": TOKENS[:, :-1], "padding_mask": np.ones((8, 6), "int32")}, TOKENS[:, 1:]


def build_gpt2():
    return hub.models.GPT2Backbone(32, 1, 2, 16, 32, max_sequence_length=6)


def add_output(backbone):
    """Return a model that holds the layers of `backbone`, but not the backbone itself."""
    model = keras.Model(backbone.input, backbone.token_embedding(backbone.output, reverse=True))
    model.compile("adam", make_cross_entropy())
    return model


def test_gemma_is_planned_as_a_transformer():
    model = add_output(hub.models.GemmaBackbone(32, 4, 2, 1, 16, 32, 8))
    plan = kip.initialize(model, X, Y, seed=0)
    assert plan.scheme.eq("gpt2").sum() == 8 and not {"fixup", "untouched"} & set(plan.scheme)
    assert set(plan.query("weight == 'scale'").scheme) == {"zeros"}
    assert "tied" in plan.query("weight == 'embeddings'").reason.item()
    assert kip.check(model, X, Y).findings.empty


def test_mixture_of_experts_has_no_unknown_weight():
    backbone = hub.models.Qwen3MoeBackbone(32, 1, 2, 1, 16, 32, 24, num_experts=4, top_k=2)
    plan = kip.initialize(hub.models.Qwen3MoeCausalLM(backbone), X, Y).set_index("weight")
    assert "untouched" not in set(plan.scheme)
    assert plan.scheme["expert_feedforward_output_dense"] == "gpt2"
    assert plan.reason["reverse_embeddings"].startswith("an output layer")


def test_position_similarity_depends_only_on_distance():
    backbone = build_gpt2()
    kip.initialize(backbone, X, seed=0)
    table = backbone.position_embedding.position_embeddings.numpy()
    distances = np.subtract.outer(range(6), range(6))[..., None]
    expected = np.cos(distances / 10 ** (np.arange(8) / 2)).mean(-1)
    np.testing.assert_allclose(table @ table.T, expected, atol=1e-6)


def test_backbone_initializer_is_a_default_but_the_users_is_not():
    backbone, initializer = build_gpt2(), keras.initializers.RandomNormal(stddev=0.1)
    assert not has_explicit_random_initializers(backbone)
    block = hub.layers.TransformerEncoder(32, 2, kernel_initializer=initializer, name="block")
    head = layers.Dense(32, kernel_initializer=initializer, name="head")
    model = keras.Model(backbone.input, head(block(backbone(backbone.input))))
    plan = kip.initialize(model, X, verbose=0).query("weight in ['kernel', 'embeddings']")
    is_users = plan.layer.str.match("block|head")
    assert set(plan[is_users].reason) == {"explicit initializer"}
    assert "untouched" not in set(plan[~is_users].scheme)
    assert has_explicit_random_initializers(model)


def test_loaded_backbone_is_preserved():
    backbone = hub.models.LlamaBackbone(32, 1, 2, 16, 32, 1)
    loaded = [0.02 * draw_normal(*w.shape, seed=i) for i, w in enumerate(backbone.weights)]
    backbone.set_weights(loaded)
    with pytest.warns(UserWarning, match="changed nothing"):
        kip.initialize(hub.models.LlamaCausalLM(backbone), X, Y)
    assert_same(backbone.get_weights(), loaded)


@pytest.mark.filterwarnings("ignore:`shuffle=True`")
def test_task_accepts_strings():
    pytest.importorskip("tensorflow_text")
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film"]
    preprocessor = hub.models.DistilBertTextClassifierPreprocessor(
        hub.models.DistilBertTokenizer(vocabulary=vocabulary), sequence_length=6
    )
    backbone = hub.models.DistilBertBackbone(8, 1, 2, 8, 16, dropout=0, max_sequence_length=6)
    model = hub.models.DistilBertTextClassifier(backbone, 2, preprocessor=preprocessor, dropout=0)
    x, y = ["good film", "bad film"] * 8, np.array([1, 0] * 8)
    kip.initialize(model, x, y)
    expected = model.evaluate(x, y, verbose=0, return_dict=True)["loss"]
    assert kip.check(model, x, y).samples.loss[0] == pytest.approx(expected, rel=1e-4)
    monitor = kip.VarianceMonitor(x, y, verbose=0)
    model.fit(x, y, callbacks=[monitor], verbose=0)
    assert monitor.samples.loss[0] == pytest.approx(expected, rel=1e-4)
