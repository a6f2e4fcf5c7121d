"""E2B's other classes that talk to a server. They are as in `e2b`, but for where they find it."""

from typing import Unpack

import e2b

from aenv.async_sandbox import AsyncSandbox
from aenv.cluster import OnCluster
from aenv.sandbox import Sandbox


class Template(OnCluster, e2b.Template):
    pass


class AsyncTemplate(OnCluster, e2b.AsyncTemplate):
    pass


class Volume(OnCluster, e2b.Volume):
    pass


class AsyncVolume(OnCluster, e2b.AsyncVolume):
    pass


class Secret(OnCluster, e2b.Secret):
    pass


class AsyncSecret(OnCluster, e2b.AsyncSecret):
    pass


class E2B(e2b.E2B):
    """The classes, with options of their own."""

    Sandbox: type[Sandbox]
    AsyncSandbox: type[AsyncSandbox]

    def __init__(self, **opts: Unpack[e2b.E2BClientParams]) -> None:
        for kind in (
            Sandbox,
            AsyncSandbox,
            Template,
            AsyncTemplate,
            Volume,
            AsyncVolume,
            Secret,
            AsyncSecret,
        ):
            setattr(self, kind.__name__, type(kind.__name__, (kind,), {"_bound_api_params": opts}))
