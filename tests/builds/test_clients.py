"""Builds through E2B's other clients."""

import json
import sys

from tests.e2b import prepare
from tests.e2b.test_clients import run
from tests.framework.builds import new_name
from tests.framework.sandboxes import create, sh

OLD_PYTHON = """
import sys, e2b
template = e2b.Template(file_context_path=sys.argv[1]).from_template("base").copy("note", "/note")
e2b.Template.build(template.run_cmd("cp /note built"), alias=sys.argv[2])
"""
NODE = """
const [project, context, name] = process.argv.slice(1), { Template } = require(`${project}/node_modules/e2b`);
const template = Template({ fileContextPath: context }).fromBaseImage().copy("note", "/note");
Template.build(template.runCmd("cp /note built"), name);
"""


def test_an_old_python_sdk(cluster, tmp_path):
    (tmp_path / "note").write_text(name := new_name())
    run(sys.executable, "-c", OLD_PYTHON, tmp_path, name, PYTHONPATH=prepare.OLD_SDK_PATH)
    assert sh(create(name), "cat built") == name


def test_the_npm_sdk_builds_and_the_e2b_command_lists_and_deletes(cluster, tmp_path):
    def e2b(*arguments):
        program = prepare.NPM_PROJECT / "node_modules/@e2b/cli/dist/index.js"
        return run(prepare.node(), program, "template", *arguments, HOME=tmp_path, NO_UPDATE_NOTIFIER=1)

    (tmp_path / "note").write_text(name := new_name())
    run(prepare.node(), "-e", NODE, prepare.NPM_PROJECT, tmp_path, name)
    assert sh(create(name), "cat built") == name
    assert name in [template["templateID"] for template in json.loads(e2b("list", "-f", "json"))]
    e2b("delete", "--yes", name)
    assert cluster.api.get(f"/v2/templates/{name}").status_code == 404
