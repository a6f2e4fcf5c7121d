"""Takes a picture of every view, in light and dark: `python -m tests.dashboard.pictures FOLDER`.

A small job runs meanwhile on a cluster of its own. The README's picture is `overview-light.png`.
"""

import contextlib
import itertools
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from aenv import CommandExitException, Sandbox, Template
from tests.framework.browser import chromium, sign_in
from tests.framework.builds import from_base
from tests.framework.fixtures import running_cluster
from tests.framework.isolation import isolate

WARM_UP_SECONDS = 290
BUSY = "python3 -c 'import time\nheld = b\"x\" * 2**28\nwhile 1: sum(range(10**6)); time.sleep(0.2)'"
TURNS = [
    "ls -la",
    "git init -q . && git status --short",
    "python3 -m unittest nothing",
    "sleep 0.4; echo 1 >>notes",
]


def rollout(child, dice):
    for turn in TURNS:
        with contextlib.suppress(CommandExitException):
            child.commands.run(turn)
        child.pause()
        time.sleep(dice.uniform(0, 3))
        child.connect(600)
    child.kill() if dice.random() < 0.8 else child.pause()


def job(task, stop):
    dice = random.Random(1)
    with ThreadPoolExecutor(32) as pool:
        for step in itertools.takewhile(lambda _: not stop.wait(dice.uniform(2, 6)), itertools.count()):
            for child in task.fork(600, dice.randint(2, 8), metadata={"step": str(step)}):
                pool.submit(rollout, child, dice)
            if step % 2:
                Sandbox.create_from(
                    {"templateID": "base", "timeout": 20, "autoPause": False},
                    **task.connection_config.get_api_params(),
                )


def main(folder, seconds):
    with running_cluster(nodes=2) as cluster, chromium() as browser:
        Template.build(from_base().run_cmd("mkdir task && echo prepared"), "task", **cluster.options)
        task = Sandbox.create("task", 3600, {"job": "run-7"}, **cluster.options)
        task.commands.run("echo 'assert solve(2) == 4' >task/test.py; mkdir old; touch old/file")
        task.checkpoint("prepared", metadata={"job": "run-7"}, retention=86400, durable=True)
        (one,) = task.fork(3600, metadata={"step": "first"})
        for turn in (*TURNS, "echo pass >task/test.py; rm -r old"):
            with contextlib.suppress(CommandExitException):
                one.commands.run(turn)
        one.commands.run(BUSY, background=True, timeout=0)
        one.fork(3600, metadata=[{"branch": "a"}])
        running = threading.Thread(target=job, args=(task, stop := threading.Event()))
        running.start()
        try:
            time.sleep(seconds)
            page = browser.new_page(viewport={"width": 1360, "height": 900})
            page.goto(f"{cluster.url}/ui/")
            page.get_by_label("API key").wait_for()
            page.screenshot(path=folder / "sign-in.png")
            sign_in(page, cluster.url, cluster.api_key)
            tabs = {
                f"sandbox-{tab or 'timeline'}": f"sandboxes/{one.sandbox_id}/{tab}"
                for tab in ("", "changes", "usage", "forks", "log", "terminal")
            }
            views = {name: name for name in ("sandboxes", "templates", "snapshots", "nodes")}
            for name, view in (
                {"overview": "?seconds=300", "build": "templates/task"} | views | tabs
            ).items():
                page.goto(f"{cluster.url}/ui/#/{view}")
                page.wait_for_timeout(1500)
                if name == "sandbox-timeline":
                    page.get_by_text("exit 1").click()
                elif name == "sandbox-terminal":
                    page.get_by_text("Open a shell").click()
                    page.get_by_text("$").last.wait_for()
                    page.keyboard.type("ls -la --color\n")
                for scheme in ("light", "dark"):
                    page.emulate_media(color_scheme=scheme)
                    page.wait_for_timeout(500)
                    page.screenshot(path=folder / f"{name}-{scheme}.png")
        finally:
            stop.set()
            running.join()


if __name__ == "__main__":
    isolate()
    main(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else WARM_UP_SECONDS)
