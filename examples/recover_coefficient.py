"""Find the conductivity of three layers from temperatures, by gradient descent through `solve`.

Each gradient takes one adjoint solve. Run it as `python -m examples.recover_coefficient`.
"""

import numpy as np

import tiga as tg
from examples.fem_poisson import solution

TRUTH = np.array([0.7, 1.6, 1.1])
ELEMENTS, RATE, MOMENTUM = 12, 0.8, 0.6


def temperatures(conductivity):
    x = np.linspace(0, 1, ELEMENTS + 1)
    layer = tg.from_numpy(np.arange(ELEMENTS) * len(TRUTH) // ELEMENTS)
    return solution(x, conductivity.gather(layer), np.sin(6 * np.pi * x)).solution


def main(steps=20):
    measured = temperatures(tg.tensor(TRUTH)).to_numpy()

    @tg.autograd.value_and_grad
    def misfit(logarithm):  # so that a conductivity stays positive
        error = temperatures(logarithm.exp()) - measured
        return (error**2).sum() / (measured**2).sum()

    logarithm, velocity = np.zeros(len(TRUTH)), 0
    for step in range(steps):
        loss, slope = misfit(tg.tensor(logarithm, requires_grad=True))
        velocity = MOMENTUM * velocity - RATE * slope.to_numpy()
        logarithm += velocity
        print(f"step {step}: misfit {loss.item():.2e}, conductivity {np.exp(logarithm).round(3)}")
    return np.exp(logarithm)


if __name__ == "__main__":
    main()
