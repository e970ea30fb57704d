from multiprocessing import AuthenticationError

import psutil
import pytest

from raygrad.cluster import relay
from raygrad.cluster.relay import Relay, RelayLink
from raygrad.errors import RaygradError
from tests.programs import wait_for


def test_the_relay_wants_its_key_survives_a_bad_message_and_leaves_when_idle(monkeypatch):
    monkeypatch.setattr(relay, "_IDLE_SECONDS", 0.1)
    held = Relay.acquire(other_hosts=False)
    with pytest.raises(AuthenticationError):
        RelayLink("127.0.0.1", held.port, b"another key").call("root", None)
    link = RelayLink("127.0.0.1", held.port, held.key)
    for _ in range(2):
        with pytest.raises(RaygradError, match="AttributeError"):
            link.call("root", None)

    family = psutil.Process(held._process.pid).children(recursive=True)
    held.release()
    wait_for(lambda: not any(map(relay.processes.is_alive, family)) and not held._keeper.is_alive())
    assert len(family) > 5
