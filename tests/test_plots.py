from ss_keras import plots


def test_attention_is_drawn_from_the_graph_that_align_has_traced(trained, monkeypatch):
    (expected,) = trained.align(["zwei acht"])
    monkeypatch.setattr(type(trained), "make_signatures", None)
    image = plots.attention(trained, "zwei acht").axes[0].images[0]
    assert (image.get_array() == expected["attention"]).all()
