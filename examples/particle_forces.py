"""Soft particles in a periodic box. The forces are the gradient of the energy."""

import torch

import tiga as tg


class Energy(tg.MessagePassing):
    def edge(self, src, dst, edge, reach):
        return (1 - edge.distance / reach) ** 3 / 2  # each pair is an edge both ways


def main(particles=500, steps=50, reach=1.0, box=6.0, dt=0.02):
    torch.manual_seed(0)
    positions = (box * torch.rand(particles, 3, dtype=torch.float64)).requires_grad_()
    velocities = torch.zeros_like(positions)
    # The graph follows the positions: it is searched again whenever they have changed.
    graph, energy = tg.Graph.radius(positions, reach, periodic=[box] * 3), Energy()

    def potential_and_forces():
        potential = energy(graph=graph, src={}, dst={}, reach=reach).sum()
        return potential.item(), -torch.autograd.grad(potential, positions)[0]

    start, forces = potential_and_forces()
    for _ in range(steps):  # velocity Verlet
        velocities += dt / 2 * forces
        with torch.no_grad():
            positions += dt * velocities
        potential, forces = potential_and_forces()
        velocities += dt / 2 * forces
    kinetic = velocities.square().sum().item() / 2
    print(f"energy {start:.3f} became {potential:.3f} potential + {kinetic:.3f} kinetic")
    return start, potential, kinetic


if __name__ == "__main__":
    main()
