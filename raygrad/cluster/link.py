"""How a rank reaches the actors, be it through a relay or as a Ray worker."""

import pickle
from abc import ABC, abstractmethod
from typing import Any, Literal

Target = Literal["node", "root", "migration"]


class Link(ABC):
    def call(self, target: Target, message: object) -> Any:
        """Wait for an actor's answer, however long that takes. Never for the training thread.

        Raises ConnectionError if the message may not have arrived, and is worth sending again.
        """
        # As bytes, because arrays that Ray unpacks itself would pin its object store for as long as they are kept.
        return pickle.loads(self.send(target, pickle.dumps(message)))

    @abstractmethod
    def send(self, target: Target, message: bytes) -> bytes: ...
