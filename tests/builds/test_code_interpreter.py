"""The example's template, through the package `e2b-code-interpreter`."""

import base64

import pytest
from e2b import SandboxException, Template, TimeoutException
from e2b_code_interpreter import Sandbox

from examples.code_interpreter.build import NAME, template
from tests.builds.prepare import WHEELS
from tests.framework.builds import build
from tests.framework.sandboxes import PATIENCE, fork, store
from tests.framework.waiting import SCALE

pytestmark = pytest.mark.timeout(400 * SCALE)


@pytest.fixture
def sandbox(cluster):
    if not Template.exists(NAME):
        offline = Template(file_context_path=WHEELS).from_template("base").copy(".", "/wheels", gzip=False)
        pip = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "/wheels"}
        build(template(build(offline.set_envs(pip))), NAME, memory_mb=1024)
    return Sandbox.create(envs={"OF_SANDBOX": "a"}, request_timeout=PATIENCE)


def test_cells_have_state_output_results_images_and_errors(sandbox):
    first = sandbox.run_code("import os, sys\nx = 6\nprint('é')\nprint('oh', file=sys.stderr)")
    assert (first.logs.stdout, first.logs.stderr, first.results) == (["é\n"], ["oh\n"], [])
    second = sandbox.run_code("x * 7")
    assert (second.text, second.execution_count) == ("42", 2)
    assert "".join(sandbox.run_code("!whoami; pwd").logs.stdout).split() == ["user", "/home/user"]

    (plot,) = sandbox.run_code("import matplotlib.pyplot as plt\nplt.plot([1, x]); plt.show()").results
    assert base64.b64decode(plot.png).startswith(b"\x89PNG")
    assert "<table" in sandbox.run_code("import pandas\npandas.DataFrame({'a': [x]})").results[0].html

    error = sandbox.run_code("x / 0").error
    assert (error.name, error.value) == ("ZeroDivisionError", "division by zero")
    assert "x / 0" in error.traceback
    with pytest.raises(SandboxException, match="runs Python"):
        sandbox.run_code("1", language="r")


def test_a_forked_or_resumed_kernel_keeps_its_variables(sandbox):
    sandbox.run_code("import os\nmoves = ['e4']")
    for child, move in zip(children := fork(sandbox, 2), ("e5", "c5"), strict=True):
        assert child.run_code(f"moves.append({move!r}); moves").text == f"['e4', {move!r}]"
        assert child.run_code("os.environ['E2B_SANDBOX_ID']").text == repr(child.sandbox_id)
    store(children[0])
    assert children[0].connect().run_code("moves").text == "['e4', 'e5']"
    assert sandbox.run_code("moves").text == "['e4']"


def test_a_cell_gets_the_sandboxs_variables_and_its_own_which_no_other_user_can_ask_for(sandbox):
    show = "import os; print(os.environ['OF_SANDBOX'], os.environ.get('OF_CELL'))"
    assert sandbox.run_code(show, envs={"OF_SANDBOX": "b", "OF_CELL": "'"}).logs.stdout == ["b '\n"]
    assert sandbox.run_code(show).logs.stdout == ["a None\n"]
    assert "missing or wrong" in sandbox.commands.run("curl -s 127.0.0.1:49983/envs").stdout


def test_contexts_are_apart_and_outlive_a_timeout_and_a_crash(sandbox):
    sandbox.run_code("x = 1")
    with pytest.raises(TimeoutException):
        sandbox.run_code("import time; time.sleep(9999)", timeout=1 * SCALE)
    assert sandbox.run_code("x").text == "1"

    other = sandbox.create_code_context(cwd="/tmp")
    assert sandbox.run_code("x", context=other).error.name == "NameError"
    assert sandbox.run_code("import os; os._exit(1)", context=other).error.name == "KernelDied"
    assert sandbox.run_code("import os; os.getcwd()", context=other).text == "'/tmp'"
    sandbox.restart_code_context(other)
    assert sandbox.run_code("os", context=other).error.name == "NameError"
    sandbox.remove_code_context(other)
    assert [context.id for context in sandbox.list_code_contexts()] == ["python"]
    assert sandbox.run_code("x").text == "1"


DRAW = (
    "import random, numpy; print(random.random(), numpy.random.random(), numpy.random.default_rng().random())"
)
# What `random` and NumPy give first after a seed of 7.
SEVENS = ["0.32383276483316237", "0.07630828937395717"]


def draw(sandbox):
    return "".join(sandbox.run_code(DRAW).logs.stdout).split()


def test_each_new_sandbox_is_seeded_afresh_and_a_fork_or_a_pause_keeps_the_seed(sandbox):
    assert not set(draw(sandbox)) & set(draw(Sandbox.create(request_timeout=PATIENCE)))

    sandbox.run_code("random.seed(7); numpy.random.seed(7)")
    (child,) = fork(sandbox, 1)
    store(sandbox)
    assert draw(sandbox.connect())[:2] == draw(child)[:2] == SEVENS


def test_a_template_that_has_drawn_is_seeded_afresh_but_for_the_seed_that_it_chose(sandbox):
    folder = ".ipython/profile_default/startup"
    code = "import random, numpy; numpy.random.random(); random.seed(7)"
    name = build(
        Template().from_template(NAME).run_cmd(f"cd; mkdir -p {folder}; echo '{code}' > {folder}/a.py")
    )
    one, two = (draw(Sandbox.create(name, request_timeout=PATIENCE)) for _ in range(2))
    assert set(one) & set(two) == {one[0]}

    sandbox.files.write(f"{folder}/a.py", "import numpy; numpy.random.seed(7)")
    sandbox.restart_code_context("python")
    assert draw(sandbox)[1] == SEVENS[1]
