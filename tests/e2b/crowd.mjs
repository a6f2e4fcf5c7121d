// More at once than the npm SDK's default pools hold: `node crowd.mjs <npm project>`. A queued call times out.
import { once } from "node:events";
import { createServer } from "node:http";
import { createRequire } from "node:module";

const { Sandbox } = createRequire(`${process.argv[2]}/`)("e2b");
const CROWD = 210;
const together = (call) => Promise.all(Array.from({ length: CROWD }, call));

// A fake API that answers nobody until all have asked, as a full cluster keeps creates waiting.
const held = [];
const fakeApi = createServer((_, reply) => {
  if (held.push(reply) === CROWD) held.forEach((each) => each.writeHead(204).end());
});
await once(fakeApi.listen(0, "127.0.0.1"), "listening");
await together(() => Sandbox.kill("any", { apiUrl: `http://127.0.0.1:${fakeApi.address().port}` }));
fakeApi.close();

const sandbox = await Sandbox.create({ timeoutMs: 3_600_000 });
const commands = await together(() => sandbox.commands.run("exec sleep 999", { background: true, timeoutMs: 0 }));
console.log((await sandbox.commands.list()).length);
await Promise.all(commands.map((command) => command.disconnect()));
