"""Harbor's Terminus-2 with a script in place of its model. It is imported by Harbor's own interpreter.

The script types a solution into the terminal over two turns, runs it, and waits for its end. The folder that
SCRIPT_FOLDER names holds `solve.sh`, and gets a line in `acts` for each act. SCRIPT_ROLE is one of:

- `undisturbed`;
- `parent`: paused, stored and resumed after every turn, and forked with half of the solution typed;
- `child`: takes over the parent's child from there, and is treated like the parent.
"""

import asyncio
import base64
import json
import os
import re
from pathlib import Path

import httpx
from e2b import AsyncSandbox
from harbor.agents.terminus_2.terminus_2 import Terminus2
from harbor.llms.base import BaseLLM, LLMResponse

FOLDER, ROLE = Path(os.environ["SCRIPT_FOLDER"]), os.environ["SCRIPT_ROLE"]
SCALE = float(os.environ.get("AENV_TEST_SCALE", "1"))
FORK_TURN = 2


def keystrokes():
    lines = base64.encodebytes((FOLDER / "solve.sh").read_bytes()).decode()
    middle = len(lines) // 2
    run = "base64 -d /tmp/typed >/tmp/solve.sh; bash /tmp/solve.sh; echo finished-$?\n"
    return [["ls -la\n"], ["cat >/tmp/typed\n", lines[:middle]], [lines[middle:], "C-d"], [run]]


def note(act):
    with open(FOLDER / "acts", "a") as file:
        print(ROLE, act, file=file)


async def pause_and_store(sandbox):
    await sandbox.pause()
    headers = {"X-API-Key": os.environ["E2B_API_KEY"]}
    async with httpx.AsyncClient(base_url=os.environ["E2B_API_URL"], headers=headers) as api:
        while not (detail := (await api.get(f"/sandboxes/{sandbox.sandbox_id}")).json())["durable"]:
            assert "frozenBecause" not in detail, detail
            await asyncio.sleep(0.1)
    note("stored")


class ScriptedModel(BaseLLM):
    def __init__(self):
        self.sandbox = None
        self.turn = FORK_TURN if ROLE == "child" else 0
        self.finished = False

    async def call(self, prompt, **_):
        if ROLE == "parent" and self.turn == FORK_TURN:
            (child,) = await self.sandbox.fork(count=1)
            note("forked")
            await pause_and_store(child)
            (FOLDER / "child").write_text(child.sandbox_id)
        if ROLE != "undisturbed":
            await pause_and_store(self.sandbox)
            await self.sandbox.connect(timeout=3600)
        keys = [*keystrokes()[self.turn : self.turn + 1], [""]][0]
        self.turn += 1
        self.finished |= bool(re.search(r"finished-\d", prompt))
        commands = [{"keystrokes": key, "duration": SCALE / 2} for key in keys]
        reply = {"analysis": "", "plan": "", "commands": commands, "task_complete": self.finished}
        return LLMResponse(content=json.dumps(reply))

    def get_model_context_limit(self):
        return 10**6

    def get_model_output_limit(self):
        return None


class ScriptedTerminus(Terminus2):
    def _init_llm(self, **_):
        return ScriptedModel()

    async def setup(self, environment):
        await super().setup(environment)
        if ROLE == "child":
            fresh = environment._sandbox
            environment._sandbox = await AsyncSandbox.connect((FOLDER / "child").read_text(), timeout=3600)
            await fresh.kill()
        self._llm.sandbox = environment._sandbox
