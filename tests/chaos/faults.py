"""The faults, and a seeded schedule of them.

Each takes the victim and a number from 0 to 1, which chooses the process and the length of time.
It returns whether it is seen to have hit: a process may be gone already, for instance.
"""

import contextlib
import itertools
import random
import signal
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import psutil

from headrace.pipeline.store.lease import latest_launch
from tests.chaos.recipe import OUTAGE_SECONDS, STALL_SECONDS
from tests.services import kill_tree, wait_until

# In so many steps, the ranks use up what they have fetched, and the batch server its blocks.
_STEPS_AHEAD = {"batch server": 25, "data actor": 100}


def _signal(kind, number, victim, share):
    """Returns the process, or None if it has just ended."""
    found = victim.wait_until(lambda: victim.processes(kind))
    process = found[int(share * len(found))]
    with contextlib.suppress(psutil.NoSuchProcess):
        process.send_signal(number)
        return process
    return None


def _state(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() if process.is_running() else psutil.STATUS_DEAD
    return psutil.STATUS_DEAD


def _is_gone(process):
    return _state(process) in (psutil.STATUS_DEAD, psutil.STATUS_ZOMBIE)


def _wake(process):
    """Returns whether it had stood still until now."""
    was_stopped = _state(process) == psutil.STATUS_STOPPED
    with contextlib.suppress(psutil.NoSuchProcess):
        process.resume()
    return was_stopped


def kill(kind, victim, share):
    """One that the workers cannot do without."""
    victim.wait_until(lambda: victim.processes(kind))
    starts = victim.said("Starting ")
    process = _signal(kind, signal.SIGKILL, victim, share)
    return bool(process) and victim.restarts(starts, _STEPS_AHEAD.get(kind, 25))


def kill_replaced(kind, victim, share):
    """One that is replaced while training goes on."""
    process = _signal(kind, signal.SIGKILL, victim, share)
    return bool(process) and victim.wait_until(lambda: _is_gone(process))


def kill_driver(victim, share):
    victim.launch.process.kill()
    victim.launch.ends_with(-signal.SIGKILL)
    victim.relaunch()
    return True


def kill_everything(victim, share):
    kill_tree(victim.cluster.process)
    kill_tree(victim.launch.process)
    victim.cluster.stop()
    victim.cluster.start()
    victim.relaunch()
    return True


def tell_driver(number, victim, share):
    victim.wait_until(lambda: "Starting " in victim.launch.output)
    victim.launch.process.send_signal(number)
    assert "Traceback" not in victim.launch.ends_with(1)
    ended = latest_launch(victim.run.storage)
    assert (ended.state, ended.stop_reason) == ("stopped", number.name), victim.launch.output
    victim.relaunch()
    return True


def pause(kind, least, most, victim, share):
    if process := _signal(kind, signal.SIGSTOP, victim, share):
        victim.sleep(least + share * (most - least))
    return bool(process) and _wake(process)


def freeze(kind, victim, share):
    """For good: only the watchdog can get the run going again."""
    starts, stalls = victim.said("Starting "), victim.said("No progress for")
    if not (process := _signal(kind, signal.SIGSTOP, victim, share)):
        return False
    victim.restarts(starts, _STEPS_AHEAD.get(kind, 25))
    if victim.said("No progress for") == stalls:  # a rollback came first
        _wake(process)
        return False
    victim.wait_until(lambda: _is_gone(process))
    return True


def outage(how, victim, share, meanwhile=lambda victim, share: time.sleep(2 * share)):
    """The run may give up only if the storage was away for `checkpoint.outage_seconds`."""
    victim.wait_until(lambda: "Starting " in victim.launch.output)
    began = time.monotonic()
    with victim.storage.broken(how, victim) as has_hit:
        wait_until(lambda: has_hit() or _has_ended(victim), 180)
        assert has_hit(), victim.launch.output
        meanwhile(victim, share)
    seconds, saves = time.monotonic() - began, victim.said("Saved step")
    wait_until(lambda: victim.said("Saved step") > saves or _has_ended(victim), 180)
    if _has_ended(victim):
        assert "checkpoint.outage_seconds" in victim.launch.ends_with(1)
        assert seconds >= OUTAGE_SECONDS, victim.launch.output
        victim.relaunch()
    return True


def _has_ended(victim):
    return victim.launch.process.poll() is not None


def _until_it_gives_up(victim, share):
    victim.launch.ends_with(1)


def _kill_a_worker(victim, share):
    assert _signal("worker", signal.SIGKILL, victim, share)
    time.sleep(2 * share)


class Fault(NamedTuple):
    group: str
    name: str
    strike: Callable
    moments: tuple[str, ...] = ("training", "saving", "starting")


def _deck(outages):
    """Forty faults. `outages` are the ways in which the run's storage can fail."""
    needed = [*["worker"] * 6, "batch server", "batch server", "relay", "controller"]
    replaced = ["data actor", "data actor", "reader", "helper of Ray's"]
    paused = ["worker", "worker", "driver", "batch server", "data actor", "relay", "raylet"]
    # Before the first step the watchdog waits ten minutes.
    stepping, long = ("training", "saving"), (STALL_SECONDS + 0.5, STALL_SECONDS + 2)
    ways = itertools.cycle(outages)
    return [
        *(Fault("kill", f"kill a {kind}", partial(kill, kind)) for kind in needed),
        *(Fault("kill", f"kill a {kind}", partial(kill_replaced, kind)) for kind in replaced),
        *[Fault("kill", "kill the driver", kill_driver)] * 2,
        Fault("kill", "kill the driver and all of Ray", kill_everything),
        *(Fault("pause", f"pause a {kind}", partial(pause, kind, 0.3, 2)) for kind in paused),
        Fault("long pause", "pause the driver for long", partial(pause, "driver", *long)),
        *(
            Fault("long pause", f"freeze a {kind}", partial(freeze, kind), stepping)
            for kind in ("worker", "worker", "batch server", "data actor")
        ),
        *(
            Fault("signal", f"{number.name} to the driver", partial(tell_driver, number))
            for number in (signal.SIGHUP, signal.SIGHUP, signal.SIGTERM)
        ),
        *(Fault("storage", how, partial(outage, how)) for how in itertools.islice(ways, 6)),
        *(
            Fault("storage", f"{how}, {what}", partial(outage, how, meanwhile=action), stepping)
            for what, action, how in [
                ("and a killed worker", _kill_a_worker, outages[0]),
                ("until the run gives up", _until_it_gives_up, outages[0]),
            ]
        ),
    ]


def schedule(seed, count, outages):
    """Shuffled decks, one after another. Each fault has a moment and a number from 0 to 1."""
    chance, deck, faults = random.Random(seed), _deck(outages), []
    while len(faults) < count:
        faults += chance.sample(deck, len(deck))
    return [(fault, chance.choice(fault.moments), chance.random()) for fault in faults[:count]]
