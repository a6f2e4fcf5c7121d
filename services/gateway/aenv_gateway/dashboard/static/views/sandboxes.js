// Finding sandboxes, and acting on several. The cluster filters and pages, so their number does not matter.

import { each, metadataFilter, page, path, request, send } from "../api.js";
import { count, mib, visible } from "../format.js";
import { useAction, useLoad, useSelection } from "../hooks.js";
import { Action, Choice, Confirmed, Field, Filters, html, Labels, Loaded, Page, Pager, SandboxLink, State, Table, Time } from "../parts.js";

const ROUTE = "/sandboxes";
const PAGE = 50;
const STATES = [["", "Running or paused"], ["running", "Running"], ["paused", "Paused"], ["ended", "Ended"]];
const COLUMNS = {
  Sandbox: (row) => html`<${SandboxLink} id=${row.sandboxID} />`,
  State: (row) => html`<${State} of=${row} />`,
  Template: (row) => html`<span class="clipped">${visible(row.alias)}</span>`,
  Size: (row) => `${row.cpuCount} CPU, ${mib(row.memoryMB)}`,
  Started: (row) => html`<${Time} at=${row.startedAt} />`,
  Labels: (row) => html`<${Labels} of=${row.metadata} />`,
};

/** Takes an error with that status to mean that there is nothing left to do. */
const unless = (status) => (error) => {
  if (error.status !== status) throw error;
};
export const pause = (id) => send("POST", path`/sandboxes/${id}/pause`).catch(unless(409));
export const resume = (id) => send("POST", path`/v2/sandboxes/${id}/connect`);
export const kill = (id) => send("DELETE", path`/sandboxes/${id}`).catch(unless(404));

export function Sandboxes({ query }) {
  const { labels = "", state, template, id } = query;
  const load = (signal) => {
    const filters = { metadata: metadataFilter(labels), state, template: template?.trim(), sandboxID: id?.trim() };
    return page("/v2/sandboxes", { ...filters, limit: PAGE, nextToken: query.page }, signal);
  };
  const loaded = useLoad(load, [query], 3);
  const selection = useSelection(loaded.data?.rows.map((row) => row.sandboxID) ?? []);
  const { busy, act } = useAction(loaded.reload);
  const { chosen } = selection;
  const those = count(chosen.length, "sandbox", "sandboxes");
  const onEach = (work, done) => () => act(() => each(chosen, work).then(() => `${done} ${those}.`));
  async function killAll() {
    const { body } = await request("DELETE", "/sandboxes", { query: { metadata: metadataFilter(labels), state } });
    return `Killed ${count(body.deleted, "sandbox", "sandboxes")}.`;
  }
  const none = busy || !chosen.length;
  const actions = state !== "ended" && html`
    <span class="quiet">${chosen.length} selected</span>
    <${Action} disabled=${none} onClick=${onEach(pause, "Paused")}>Pause<//>
    <${Action} disabled=${none} onClick=${onEach(resume, "Resumed")}>Resume<//>
    <${Confirmed} disabled=${none} verb="Kill" question="Kill ${those}? This cannot be undone." onClick=${onEach(kill, "Killed")} />
    ${labels.trim() && !template && !id && html`
      <${Confirmed} disabled=${busy} verb="Kill all" onClick=${() => act(killAll)}
        question="Kill every ${state || "running or paused"} sandbox with ${labels}, on all pages? This cannot be undone.">
        Kill all that match
      <//>`}`;
  const empty = labels || state || template || id
    ? "No sandbox matches."
    : html`No sandbox is running or paused. Start one with <code>aenv start</code>.`;
  return html`
    <${Page} title="Sandboxes" actions=${actions}>
      <${Filters} route=${ROUTE}>
        <${Field} label="Labels" name="labels" value=${labels} placeholder="job=run-7 step=12" wide />
        <${Choice} label="State" name="state" value=${state} options=${STATES} />
        <${Field} label="Template" name="template" value=${template} />
        <${Field} label="Id" name="id" value=${id} />
      <//>
      <${Loaded} state=${loaded} what="sandboxes">
        ${({ rows, next }) => html`
          <${Table} label="Sandboxes" rows=${rows} id="sandboxID" columns=${COLUMNS} selection=${state !== "ended" && selection} empty=${empty} />
          <${Pager} route=${ROUTE} query=${query} next=${next} />`}
      <//>
    <//>`;
}
