"""One group of rollouts: prepare a task once, fork it 8 times, score each, and mask the platform's faults."""

from concurrent.futures import ThreadPoolExecutor

from aenv import CommandExitException, PlatformFault, Sandbox


def rollout(child: Sandbox | Exception) -> float | None:
    try:
        if isinstance(child, Exception):
            raise child
        with child:  # kills it at the end, and raises if the platform has broken it
            child.commands.run("echo $((SEED % 3)) >answer")  # your agent acts here
            child.commands.run("sh check.sh")
        return 1.0
    except CommandExitException:
        return 0.0
    except PlatformFault:
        return None  # masked


with Sandbox.create("base") as task, ThreadPoolExecutor(8) as pool:
    task.files.write("check.sh", "grep -qx 2 answer")
    print(list(pool.map(rollout, task.fork(envs=[{"SEED": str(seed)} for seed in range(8)]))))
