import pytest
import torch

from examples import causal_attention, communities, features_on_disk, gcn, particle_forces


def test_gcn_on_cora(public_data):
    assert gcn.main(public_data / "planetoid" / "cora.npz", seeds=1, epochs=40) > 70


@pytest.mark.parametrize("kind", [communities.GraphSAGE, communities.GAT])
def test_communities_are_found(kind):
    assert communities.main(kind) > 0.9


def test_causal_attention():
    inputs, result = causal_attention.main(200)
    by_head = (each.transpose(0, 1) for each in inputs)
    expected = torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=True)
    gradients = torch.autograd.grad(expected.square().sum(), inputs)
    torch.testing.assert_close(result, expected.transpose(0, 1))
    torch.testing.assert_close([x.grad for x in inputs], list(gradients), rtol=1e-4, atol=1e-4)


def test_particles_keep_their_energy():
    start, potential, kinetic = particle_forces.main(steps=20)
    assert kinetic > start / 10
    assert potential + kinetic == pytest.approx(start, rel=1e-3)


def test_training_with_the_features_on_disk():
    accuracy, features_over_peak = features_on_disk.main(nodes=32_000, budget="2MiB")
    assert accuracy > 0.8
    assert features_over_peak > 3
