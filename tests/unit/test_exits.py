"""When a loop would stop is read from three of its updates, and held against running it to its end."""

import itertools
import random
import runpy
import textwrap
import threading
import types

import pytest

from autofit.probe.same_training import exits

EPOCH = 96  # samples
LOOPS = {
    "a limit in batches": """
        done = 0
        for epoch in range(1000):
            for batch in loader:
                done += 1
                train()
                if done >= args.limit:
                    break
            if done >= args.limit:
                break
    """,
    "a limit in updates": """
        for epoch in itertools.count():
            for batch in loader:
                train()
                if args.limit and state.updates >= args.limit:
                    return
    """,
    "epochs": """
        for epoch in range(2, 7):
            for index, batch in enumerate(loader):
                train()
                if args.debug and index > 40:
                    break
    """,
    "a while and next": """
        def forever():
            while True:
                yield from loader
        batches, step = forever(), 0
        while step < args.limit:
            next(batches)
            train()
            step += 1
    """,
    "a range of batches": """
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        for step in range(args.limit):
            next(batches)
            train()
    """,
    "a range of updates": """
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        for step in range(args.limit):
            for micro in range(window):
                next(batches)
                train()
    """,
    "islice": """
        for batch in itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), args.limit):
            train()
    """,
    "a flag": """
        counts, finished = {"batches": 0}, False
        while not finished:
            for batch in loader:
                train()
                counts["batches"] += 1
                finished = counts["batches"] == args.limit
                if finished:
                    break
    """,
    "a function that is asked": """
        def should_stop(count):
            return count > args.limit - 1
        count = 0
        while True:
            for batch in loader:
                train()
                count += 1
                if should_stop(count):
                    return
    """,
    "a chained comparison": """
        step = 0
        for epoch in range(1000):
            for batch in loader:
                train()
                step += 1
                if step >= args.limit > 0:
                    return
    """,
    "a property": """
        class Run:
            step = 0
            @property
            def done(self):
                return self.step >= args.limit
        run = Run()
        for epoch in range(1000):
            for batch in loader:
                train()
                run.step += 1
                if run.done:
                    return
    """,
    "a guard against divergence": """
        step, loss, config = 0, 1.0, locals()
        for epoch in range(9):
            for index, batch in enumerate(loader):
                train()
                step += 1
                config["args"]
                if step > 40:
                    if loss > 100:
                        return
                if index == 96 // len(batch) - 1:
                    break
    """,
    "next until the epoch ends": """
        for epoch in range(4):
            batches = iter(loader)
            while True:
                try:
                    next(batches)
                except StopIteration:
                    break
                train()
    """,
    "samples": """
        seen = 0
        while True:
            for batch in loader:
                train()
                seen += len(batch)
                if seen / (args.limit * 12) >= 1:
                    return
    """,
}


def run(tmp_path, body, size, window, limit):
    """Gives the stop that three updates foretell, and the updates that the loop makes."""
    source = "import itertools\ndef main(loader, train, args, state, window):\n"
    (tmp_path / "job.py").write_text(source + textwrap.indent(textwrap.dedent(body), "    "))
    state, snapshots = types.SimpleNamespace(batches=0, updates=0), []

    def fetch():
        if state.batches == (len(snapshots) + 1) * window and len(snapshots) < 3:
            snapshots.append(exits.look())
        return [0] * size

    class Loader:
        def __iter__(self):
            return itertools.islice(iter(fetch, None), EPOCH // size)

    def train():
        state.batches += 1
        state.updates = state.batches // window

    main = runpy.run_path(str(tmp_path / "job.py"))["main"]
    exits.tree_of.cache_clear()
    args = types.SimpleNamespace(limit=limit, debug=False)
    job = threading.Thread(target=main, args=(Loader(), train, args, state, window))  # outside pytest's own loops
    job.start()
    job.join()
    return exits.stop(snapshots, snapshots, 3, window, EPOCH // size // window), state.updates


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.parametrize("seed", range(4))
def test_the_stop_is_the_one_that_the_loop_comes_to(tmp_path, name, seed):
    dice = random.Random(seed)
    size, window = dice.choice([(12, 1), (6, 2), (3, 4), (1, 12)])
    stop, updates = run(tmp_path, LOOPS[name], size, window, limit=dice.randrange(60, 400))
    assert stop.updates == updates
    assert stop.where.rpartition(":")[0].endswith("job.py")


UNREADABLE = {
    "an iterator that runs out": """
        ticks = iter(range(args.limit, -1, -1))
        while True:
            for batch in loader:
                train()
                if not next(ticks):
                    return
    """,
    "an islice made elsewhere": """
        for epoch in range(3):
            batches = itertools.islice(loader, 12)
            for batch in batches:
                train()
    """,
    "a range of what a function gives": """
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        for step in range((lambda: args.limit)()):
            next(batches)
            train()
    """,
    "a function's own variables": """
        def should_stop():
            count = state.batches
            return count >= args.limit
        for epoch in range(1000):
            for batch in loader:
                train()
                if should_stop():
                    return
    """,
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_an_end_that_cannot_be_read_is_said_to_be_unknown(tmp_path, name):
    stop, _ = run(tmp_path, UNREADABLE[name], 6, 2, 100)
    assert (stop.updates, stop.understood) == (None, False)
