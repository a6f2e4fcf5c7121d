// The cluster's hosts, and draining them.

import { get, path, send } from "../api.js";
import { mib, number, visible } from "../format.js";
import { announce, useLoad } from "../hooks.js";
import { Badge, Confirmed, html, Loaded, Meter, Page, Pager, Table } from "../parts.js";

const PAGE = 100;

export function Nodes({ query }) {
  const loaded = useLoad((signal) => get("/nodes", {}, signal), [], 3);
  // A drain can take minutes, and may be called off meanwhile, so nothing waits for one.
  const change = (method, id, done) =>
    send(method, path`/nodes/${id}/drain`)
      .then(() => announce(`${id} ${done}.`), (error) => announce(error.message, true))
      .finally(loaded.reload);
  const promised = (label, field, format) => ({ promised, capacity }) =>
    html`<${Meter} label=${label} used=${promised[field]} of=${capacity[field]} text="${format(promised[field])} of ${format(capacity[field])}" />`;
  const columns = {
    Node: (row) => html`<span class="id">${row.id}</span>`,
    Status: (row) => html`<${Badge} name=${row.status} />${row.shortage && html`<div class="quiet wraps">${visible(row.shortage)}</div>`}`,
    Runtime: (row) => `${row.runtime} ${row.runtimeVersion}`,
    Running: promised("Sandboxes", "sandboxes", number),
    "#Paused": (row) => number(row.sandboxPausedCount),
    "CPUs promised": promised("CPUs", "cpuCount", number),
    "Memory promised": promised("Memory", "memoryMB", mib),
    Action: ({ id, status }) =>
      status === "draining"
        ? html`<button onClick=${() => change("DELETE", id, "takes sandboxes again")}>Undrain</button>`
        : html`<${Confirmed} verb="Drain" question="Drain ${id}? Its sandboxes move to other nodes, and their open requests are cut off."
            onClick=${() => change("POST", id, "is drained")} />`,
  };
  const start = Math.max(Number(query.page) || 0, 0);
  return html`
    <${Page} title="Nodes">
      <${Loaded} state=${loaded} what="nodes">
        ${(nodes) => html`
          <${Table} label="Nodes" rows=${nodes.slice(start, start + PAGE)} id="id" columns=${columns} empty="No node has registered with the scheduler." />
          <${Pager} route="/nodes" query=${query} next=${nodes.length > start + PAGE && start + PAGE} />`}
      <//>
    <//>`;
}
