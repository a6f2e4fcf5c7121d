// One user's program for the npm SDK: `node story.mjs <npm project>`. It prints "ok" if all went well.
import assert from "node:assert/strict";
import { createRequire } from "node:module";

const { Sandbox, CommandExitError, SandboxNotFoundError } = createRequire(`${process.argv[2]}/`)("e2b");

const sandbox = await Sandbox.create({
  timeoutMs: 3_600_000,
  requestTimeoutMs: 600_000,
  metadata: { "a b": "c&d" },
  envs: { WORD: "héllo" },
});
assert.equal((await sandbox.commands.run("echo $WORD $USER")).stdout, "héllo user\n");
await assert.rejects(sandbox.commands.run("exit 3"), (e) => e instanceof CommandExitError && e.exitCode === 3);

let watcher;
const event = await new Promise((resolve, reject) => {
  sandbox.files
    .watchDir("/dev/shm", resolve, { timeoutMs: 0 })
    .then((handle) => ((watcher = handle), sandbox.files.write("/dev/shm/state", "in memory")))
    .catch(reject);
});
assert.equal(event.name, "state");
await watcher.stop();

const cat = await sandbox.commands.run("cat /dev/shm/state -", { background: true, stdin: true });
await sandbox.commands.sendStdin(cat.pid, "!");
await sandbox.commands.closeStdin(cat.pid);
assert.match((await cat.wait()).stdout, /!$/);

await sandbox.files.write("/dev/shm/state", "in memory");
assert.equal(await (await fetch(await sandbox.downloadUrl("/dev/shm/state"))).text(), "in memory");
const listed = await Sandbox.list({ query: { metadata: { "a b": "c&d" } } }).nextItems();
assert.deepEqual(listed.map((info) => info.sandboxId), [sandbox.sandboxId]);

assert.deepEqual([await sandbox.pause(), await sandbox.pause(), await sandbox.isRunning()], [true, false, false]);
await sandbox.connect({ timeoutMs: 3_600_000 });
const { snapshotId } = await sandbox.createSnapshot();
for (const copy of [...(await sandbox.fork({ count: 2 })), await Sandbox.create(snapshotId)]) {
  assert.equal(await copy.files.read("/dev/shm/state"), "in memory");
  await copy.kill();
}
assert.deepEqual([await Sandbox.deleteSnapshot(snapshotId), await Sandbox.deleteSnapshot(snapshotId)], [true, false]);

const sleeper = await sandbox.commands.run("sleep 999", { background: true });
await Promise.all([assert.rejects(sleeper.wait(), /sandbox was killed or reached its end of life/), sandbox.kill()]);
await assert.rejects(sandbox.getInfo(), SandboxNotFoundError);
console.log("ok");
