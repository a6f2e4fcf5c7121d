"""Search for the patches that make a test suite pass, with fork and rollback.

Each round checkpoints the best state so far. A few forks share the candidate patches, and each rolls back to
the checkpoint before every try. A try that the platform spoiled is masked and made again, never scored zero.
"""

from concurrent.futures import ThreadPoolExecutor

from aenv import PlatformFault, Sandbox

WIDTH = 2
TRIES = 3
# The seconds that any one step may take. The SDK's own 60 are too few on an emulated host.
PATIENCE = 1200

SOURCE = 'add() { echo $(($1 - $2)); }\nhalf() { echo $(($1 * 2)); }\nmean() { half "$(add "$1" 0)"; }\n'
# Prints a line for each test that passes.
TESTS = """. ./lib.sh
[ "$(add 2 3)" = 5 ] && echo add
[ "$(half 8)" = 4 ] && echo half
[ "$(mean 3 7)" = 5 ] && echo mean
true
"""
BEST_SCORE = 3
# A model would propose these, as scripts for sed.
PATCHES = ["s/- [$]2/+ $2/", "s/- [$]2/* $2/", r"s/\* 2/\/ 2/", 's/"$1" 0/"$1" "$2"/']


def attempt(sandbox: Sandbox, snapshot: str, patch: str) -> int:
    """Leaves the sandbox in the snapshot's state with the patch applied, and returns its score."""
    sandbox.rollback(snapshot)
    done = sandbox.commands.run(
        'sed -i "$PATCH" lib.sh; sh tests.sh', envs={"PATCH": patch}, timeout=PATIENCE
    )
    return len(done.stdout.split())


def explore(worker: Sandbox, snapshot: str, patches: list[str]) -> dict[str, int]:
    """The score of each patch, or none if they are masked."""
    try:
        with worker:
            return {patch: attempt(worker, snapshot, patch) for patch in patches}
    except PlatformFault as fault:
        print(f"masked {len(patches)} tries: {fault}")
        return {}


def score_all(root: Sandbox, snapshot: str, patches: list[str]) -> dict[str, int]:
    scores: dict[str, int] = {}
    for _ in range(TRIES):
        if not (left := [patch for patch in patches if patch not in scores]):
            break
        workers = [child for child in root.fork(count=WIDTH, timeout=PATIENCE) if isinstance(child, Sandbox)]
        shares = [left[index :: len(workers)] for index in range(len(workers))]
        with ThreadPoolExecutor(WIDTH) as pool:
            for found in pool.map(explore, workers, [snapshot] * WIDTH, shares):
                scores |= found
    return scores


def main() -> None:
    with Sandbox.create(timeout=3 * PATIENCE, request_timeout=PATIENCE) as root:
        root.files.write("lib.sh", SOURCE)
        root.files.write("tests.sh", TESTS)
        patches, score = list(PATCHES), 0
        while patches and score < BEST_SCORE:
            snapshot = root.checkpoint(retention=3 * PATIENCE).snapshot_id
            try:
                scores = score_all(root, snapshot, patches)
                best = max(scores, key=scores.__getitem__)
                score = attempt(root, snapshot, best)
            finally:
                Sandbox.delete_snapshot(snapshot)
            patches.remove(best)
            print(f"{score} of {BEST_SCORE} tests pass after {best}")


if __name__ == "__main__":
    main()
