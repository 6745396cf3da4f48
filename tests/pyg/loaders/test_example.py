from examples import minibatch_sage


def test_graphsage_on_cora(public_data, oracle):
    assert minibatch_sage.main(public_data / "planetoid" / "cora.npz", seeds=1, epochs=10) > 70
