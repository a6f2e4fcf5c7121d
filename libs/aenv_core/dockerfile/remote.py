"""The sources of ADD that are URLs or git repositories. They are fetched in a sandbox, never on a host."""

import posixpath
import re
from urllib.parse import parse_qsl, unquote, urlsplit

from aenv_core.dockerfile.actions import Download, Source
from aenv_core.errors import InvalidArgument, Unsupported

FOLDER = "/fetched"

# A file whose server names no time gets that of 1970, as in Docker.
_FILE = f"""
mkdir {FOLDER}; touch /began
curl --fail --silent --show-error --location --globoff --proto =http,https --retry 3 --remote-time \
  --create-dirs --output "$2" --url "$1"
touch --reference="$2" "$2"; chmod 600 "$2"
[ "$2" -ot /began ] || touch --date=@0 "$2"
[ -z "$3" ] || found=$("${{3%%:*}}sum" <"$2") found=${{3%%:*}}:${{found%% *}}
[ "$3" = "$found" ] || {{ echo "its checksum is $found" >&2; exit 1; }}
"""
_REPOSITORY = f"""
git -c init.defaultBranch=master init --quiet {FOLDER}; cd {FOLDER}
git remote add -- origin "$1"
git fetch --quiet --depth=1 -- origin "$2" || git fetch --quiet -- origin "$2"
git checkout --quiet FETCH_HEAD
found=$(git rev-parse HEAD)
case $found in "$3"*) ;; *) echo "its commit is $found" >&2; exit 1;; esac
[ "$4" = false ] || git submodule --quiet update --init --recursive
[ "$5" = true ] || find . -name .git -prune -exec rm -r {{}} +
"""
_OVER_SSH = re.compile(r"ssh://|[\w.-]+@[\w.-]+:")
_CHECKSUM = re.compile(r"|sha256:[0-9a-f]{64}|sha384:[0-9a-f]{96}|sha512:[0-9a-f]{128}")
_GIT_OPTIONS = {"ref", "branch", "tag", "subdir", "checksum", "commit", "keep-git-dir", "submodules"}


def is_remote(source: str) -> bool:
    return source.startswith(("http://", "https://", "git://")) or bool(_OVER_SSH.match(source))


def download(source: str, checksum: str, keep_git_folder: bool) -> tuple[Download, Source]:
    if _OVER_SSH.match(source):
        raise Unsupported("a build has no SSH agent: give the repository's https URL")
    try:
        url = urlsplit(source)
    except ValueError as error:
        raise InvalidArgument(f"its URL is malformed: {error}") from None
    if url.scheme != "git" and not url.path.endswith(".git"):
        if not _CHECKSUM.fullmatch(checksum):
            raise InvalidArgument("expected --checksum=sha256: and 64 hexadecimal digits")
        name = posixpath.basename(unquote(url.path).rstrip("/")).replace("\0", "")
        path = f"{FOLDER}/{name if name.strip('.') else '__unnamed__'}"
        return Download(_script(_FILE, source, path, checksum), bool(checksum)), Source(name, path)

    options = {name: value or "true" for name, value in parse_qsl(url.query, keep_blank_values=True)}
    if unknown := options.keys() - _GIT_OPTIONS:
        raise InvalidArgument(f"a repository's URL takes no option {min(unknown)[:60]}")
    ref, _, folder = url.fragment.partition(":")
    named = [
        f"refs/{kind}/{options[key]}"
        for key, kind in (("branch", "heads"), ("tag", "tags"))
        if key in options
    ]
    ref = ref or options.get("ref") or "".join(named[:1]) or "HEAD"
    checksum = checksum or options.get("checksum") or options.get("commit", "")
    keep = "true" if keep_git_folder else options.get("keep-git-dir", "false")
    address = url._replace(query="", fragment="").geturl()
    argv = _script(_REPOSITORY, address, ref, checksum, options.get("submodules", "true"), keep)
    folder = posixpath.normpath(f"/./{folder or options.get('subdir', '')}")
    return Download(argv, bool(checksum)), Source(folder, FOLDER + folder)


def _script(text: str, *arguments: str) -> tuple[str, ...]:
    if "\0" in "".join(arguments):
        raise InvalidArgument("its URL holds a NUL")
    return ("/bin/sh", "-ec", text, "ADD", *arguments)
