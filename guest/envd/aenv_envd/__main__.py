import sys

# asyncio and hashlib load OpenSSL if they can, which would put megabytes into every snapshot.
sys.modules.update(dict.fromkeys(("ssl", "_hashlib")))  # type: ignore[arg-type]

from aenv_envd.daemon import main  # noqa: E402

main()
