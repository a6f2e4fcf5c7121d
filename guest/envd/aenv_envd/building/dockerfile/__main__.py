"""Its arguments are the pieces of an order in JSON. It fails as RUN's command did, or with a reason."""

import json
import os
import shutil
import sys
from types import SimpleNamespace

from aenv_envd.building.dockerfile import PRIVATE, copying, running, sources
from aenv_envd.errors import Refusal, attempt
from aenv_envd.files import paths


def main(order: SimpleNamespace) -> int:
    action, trees = order.action, [sources.Tree(root) for root in order.roots]
    match order.verb:
        case "Digest":
            print(sources.digest(zip(trees, order.inputs, strict=True)))
        case "Run":
            return running.run(action, trees, vars(order.proxies), vars(order.secrets))
        case "Copy":
            copying.copy(action, trees)
        case "MakeFolder":
            with attempt(f"create {action.path}"):
                folder = os.path.realpath(copying.absolute(action.path, action.user))
                paths.make_folders(folder, copying.owner_named(action.user))
        case "DropCaches":
            shutil.rmtree(PRIVATE, ignore_errors=True)
    return 0


if __name__ == "__main__":
    os.umask(0o022)
    try:
        with attempt("perform the step"):
            sys.exit(main(json.loads("".join(sys.argv[1:]), object_hook=lambda it: SimpleNamespace(**it))))
    except Refusal as refusal:
        sys.exit(refusal.message)
