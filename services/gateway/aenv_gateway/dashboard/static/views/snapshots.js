// Finding snapshots, and deleting them.

import { each, metadataFilter, page, path, request, send } from "../api.js";
import { count, mib } from "../format.js";
import { useAction, useLoad, useSelection } from "../hooks.js";
import { Badge, Confirmed, Field, Filters, html, Labels, Loaded, Page, Pager, SandboxLink, Table, Time } from "../parts.js";

const ROUTE = "/snapshots";
const COLUMNS = {
  Snapshot: (row) => html`<span class="id">${row.snapshotID}</span>${row.names.map((name) => html`<div>${name}</div>`)}`,
  Of: (row) => html`<${SandboxLink} id=${row.sandboxID} />`,
  Keeps: (row) => (row.memory ? `disk and ${mib(row.memoryMB)}` : "disk"),
  Stored: (row) => html`<${Badge} name=${row.durable ? "durable" : "on its node"} tone=${row.durable ? "good" : "calm"} />`,
  Taken: (row) => html`<${Time} at=${row.createdAt} />`,
  Expires: (row) => (row.expiresAt ? html`<${Time} at=${row.expiresAt} />` : "never"),
  Labels: (row) => html`<${Labels} of=${row.metadata} route=${ROUTE} />`,
};

export function Snapshots({ query }) {
  const { labels = "", sandbox } = query;
  const filters = () => ({ metadata: metadataFilter(labels), sandboxID: sandbox?.trim() });
  const loaded = useLoad((signal) => page(ROUTE, { ...filters(), limit: 50, nextToken: query.page }, signal), [query], 10);
  const selection = useSelection(loaded.data?.rows.map((row) => row.snapshotID) ?? []);
  const { busy, act } = useAction(loaded.reload);
  const those = count(selection.chosen.length, "snapshot");
  const deleteChosen = () => each(selection.chosen, (id) => send("DELETE", path`/templates/${id}`)).then(() => `Deleted ${those}.`);
  const deleteAll = async () => `Deleted ${count((await request("DELETE", ROUTE, { query: filters() })).body.deleted, "snapshot")}.`;
  const actions = html`
    <span class="quiet">${selection.chosen.length} selected</span>
    <${Confirmed} disabled=${busy || !selection.chosen.length} verb="Delete" question="Delete ${those}? Sandboxes that started from them go on." onClick=${() => act(deleteChosen)} />
    ${labels.trim() && !sandbox && html`
      <${Confirmed} disabled=${busy} verb="Delete all" question="Delete every snapshot with ${labels}, on all pages?" onClick=${() => act(deleteAll)}>
        Delete all that match
      <//>`}`;
  const empty = labels || sandbox ? "No snapshot matches." : html`There is no snapshot. Take one with <code>aenv snapshot create</code>.`;
  return html`
    <${Page} title="Snapshots" actions=${actions}>
      <${Filters} route=${ROUTE}>
        <${Field} label="Labels" name="labels" value=${labels} placeholder="job=run-7" wide />
        <${Field} label="Of the sandbox" name="sandbox" value=${sandbox} />
      <//>
      <${Loaded} state=${loaded} what="snapshots">
        ${({ rows, next }) => html`
          <${Table} label="Snapshots" rows=${rows} id="snapshotID" columns=${COLUMNS} selection=${selection} empty=${empty} />
          <${Pager} route=${ROUTE} query=${query} next=${next} />`}
      <//>
    <//>`;
}
