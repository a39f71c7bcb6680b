"""The agent's side of a workload: what a node does with its allocation. main.py chooses one and drives it."""

import abc
from typing import Sequence


class Workload(abc.ABC):
    CAPABILITIES: Sequence[str]  # The parts of the orders that it obeys.

    @abc.abstractmethod
    def step(self) -> None:
        """Follow the orders, report if that is due, and wait a moment. Setting the client's `leaving` ends the loop."""

    @abc.abstractmethod
    def stop(self) -> None:
        """End all that it has started, and write a last report."""
