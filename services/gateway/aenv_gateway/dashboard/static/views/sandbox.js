// One sandbox, also for a day after its end: what it is, what can be done to it, and its tabs.

import { ApiError, get, path, send } from "../api.js";
import { AMBER, BLUE, Chart, GREEN } from "../chart.js";
import { bytes, clock, count, mib, percent, visible } from "../format.js";
import { go, href, useAction, useLoad } from "../hooks.js";
import { Action, Badge, Confirmed, Empty, Field, Filters, html, Labels, Loaded, Page, SandboxLink, State, Table, Time } from "../parts.js";
import { Forks } from "./forks.js";
import { kill, pause, resume } from "./sandboxes.js";
import { Terminal } from "./terminal.js";
import { Timeline } from "./timeline.js";

const TABS = new Map([
  ["", ["Timeline", Timeline]],
  ["changes", ["Changed files", Changes]],
  ["usage", ["Usage", Usage]],
  ["forks", ["Forks", Forks]],
  ["terminal", ["Terminal", Terminal]],
  ["log", ["Log", Log]],
]);
const MOST_CHANGES = 500;
const LOG_PAGE = 1000;

async function describe(id, signal) {
  const [[sandbox], events] = await Promise.all([
    get("/v2/sandboxes", { sandboxID: id, state: "running,paused,ended" }, signal),
    get(path`/events/sandboxes/${id}`, { limit: 1000 }, signal),
  ]);
  if (!sandbox) throw new ApiError(404, "it was not found, or ended over a day ago");
  return { sandbox, events };
}

export function Sandbox({ names: [id, tab = ""], query }) {
  const loaded = useLoad((signal) => describe(id, signal), [id], 2);
  const { busy, act } = useAction(loaded.reload);
  const { sandbox } = loaded.data ?? {};
  const base = path`/sandboxes/${id}`;
  async function fork() {
    const [{ sandbox: child, error }] = await send("POST", `${base}/fork`, { count: 1 });
    if (error) throw new Error(error.message);
    go(`${base}/forks`);
    return `Forked as ${child.sandboxID}.`;
  }
  const isPaused = sandbox?.state === "paused";
  const actions = sandbox && sandbox.state !== "ended" && html`
    <${Action} disabled=${busy} onClick=${() => act(() => (isPaused ? resume : pause)(id).then(() => (isPaused ? "Resumed." : "Paused.")))}>
      ${isPaused ? "Resume" : "Pause"}
    <//>
    <${Action} disabled=${busy || isPaused} onClick=${() => act(fork)}>Fork<//>
    <${Confirmed} disabled=${busy} verb="Kill" question="Kill ${id}? This cannot be undone." onClick=${() => act(() => kill(id).then(() => "Killed."))} />`;
  const link = ([name, [title]]) => html`<a href=${href(`${base}/${name}`)} aria-current=${name === tab ? "page" : null}>${title}</a>`;
  const [, Tab] = TABS.get(tab) ?? TABS.get("");
  return html`
    <${Page} title=${id} heading=${html`<span class="id">${visible(id)}</span> ${sandbox && html`<${State} of=${sandbox} />`}`} actions=${actions}>
      <${Loaded} state=${loaded} what="this sandbox">
        ${(data) => html`
          <${Facts} ...${data} />
          <nav class="tabs" aria-label="About this sandbox">${[...TABS].map(link)}</nav>
          <${Tab} ...${data} base=${base} query=${query} />`}
      <//>
    <//>`;
}

function Facts({ sandbox, events }) {
  const fault = events.findLast((event) => event.platformFault);
  const [ending, at] = { running: ["Deadline", sandbox.endAt], paused: ["Deleted", sandbox.expiresAt], ended: ["Ended", sandbox.endAt] }[sandbox.state];
  const facts = {
    Template: visible(sandbox.alias),
    Size: `${sandbox.cpuCount} CPU, ${mib(sandbox.memoryMB)}, disk ${mib(sandbox.diskSizeMB)}`,
    Node: events[0]?.eventData.node_id,
    Started: html`<${Time} at=${sandbox.startedAt} />`,
    [ending]: at ? html`<${Time} at=${at} />` : "never",
    "Forked from": sandbox.parentID && html`<${SandboxLink} id=${sandbox.parentID} />`,
    Labels: Object.keys(sandbox.metadata).length > 0 && html`<${Labels} of=${sandbox.metadata} most=${256} />`,
  };
  return html`
    ${fault && html`<p class="notice bad">The platform broke this rollout, so mask it: ${visible(fault.eventData.detail)}</p>`}
    <dl class="card facts">
      ${Object.entries(facts).map(([name, value]) => value && html`<div><dt>${name}</dt><dd>${value}</dd></div>`)}
    </dl>`;
}

function Changes({ sandbox, base, query }) {
  const isGone = sandbox.state === "ended";
  const loaded = useLoad((signal) => (isGone ? [] : get(`${base}/changes`, { path: query.path, since: query.since }, signal)), [query]);
  if (isGone) return html`<${Empty}>Its disk went with it. Changes can be listed only while a sandbox runs or is paused.<//>`;
  const columns = {
    Change: (row) => html`<${Badge} name=${row.kind} />`,
    Type: (row) => row.type,
    Path: (row) => html`<code class="wraps">${visible(row.path)}</code>`,
  };
  return html`
    <${Filters} route="${base}/changes" submit="Compare">
      <${Field} label="Path" name="path" value=${query.path} placeholder="/" wide />
      <${Field} label="Since" name="since" value=${query.since} placeholder="its start, or a snapshot" />
    <//>
    <${Loaded} state=${loaded} what="changed files">
      ${(rows) => html`
        <div class="row apart">
          <span class="quiet">${count(rows.length, "change")}${rows.length > MOST_CHANGES && `, of which the first ${MOST_CHANGES} are shown. Give a path to see others`}</span>
          <button onClick=${loaded.reload}>Look again</button>
        </div>
        <${Table} label="Changed files" rows=${rows.slice(0, MOST_CHANGES)} id="path" columns=${columns} empty="No file has changed." />`}
    <//>`;
}

function Usage({ sandbox, base }) {
  const isGone = sandbox.state === "ended";
  const loaded = useLoad((signal) => (isGone ? [] : get(`${base}/metrics`, {}, signal)), [isGone], 5);
  function charts(samples) {
    if (!samples.length) return html`<${Empty}>No samples. Its node keeps them only while it has the sandbox.<//>`;
    const times = samples.map((it) => Date.parse(it.timestamp) / 1000);
    const line = (label, colour, field, unit = 2 ** 20) => ({ label, colour, values: samples.map((it) => it[field] / unit) });
    const last = samples.at(-1);
    return html`
      <div class="charts">
        <${Chart} title="CPU, of ${last.cpuCount}" times=${times} least=${100} format=${(it) => percent(it, 100)} series=${[line("used", GREEN, "cpuUsedPct", 1)]} />
        <${Chart} title="Memory, of ${bytes(last.memTotal)}" times=${times} format=${mib} series=${[line("used", BLUE, "memUsed"), line("cache", AMBER, "memCache")]} least=${10} />
        <${Chart} title="Disk, of ${bytes(last.diskTotal)}" times=${times} format=${mib} series=${[line("used", BLUE, "diskUsed")]} />
      </div>`;
  }
  return html`<${Loaded} state=${loaded} what="usage">${charts}<//>`;
}

function Log({ base, query }) {
  const loaded = useLoad((signal) => get(`${base}/logs`, { start: query.start, limit: LOG_PAGE }, signal), [query], 3);
  return html`
    <${Loaded} state=${loaded} what="the log">
      ${({ logEntries: entries }) => html`
        <pre class="card log">
          ${entries.map((it) => html`<div class=${it.level}><span class="quiet">${clock(it.timestamp)}</span> ${visible(it.message)}</div>`)}
          ${!entries.length && "Nothing has been logged."}
        </pre>
        ${entries.length === LOG_PAGE && html`<a class="button" href=${href(`${base}/log`, { start: Date.parse(entries.at(-1).timestamp) })}>Later entries</a>`}`}
    <//>`;
}
