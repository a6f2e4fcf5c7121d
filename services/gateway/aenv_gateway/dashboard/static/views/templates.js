// Templates, their builds, and a build's log.

import { useRef } from "preact/hooks";
import { get, page, path } from "../api.js";
import { clock, duration, mib, output, visible } from "../format.js";
import { go, href, useLoad } from "../hooks.js";
import { Badge, Empty, Field, html, Loaded, Page, Pager, Table, Time } from "../parts.js";

const LOG_PAGE = 1000;

const size = (row) => row.cpuCount > 0 && `${row.cpuCount} CPU, ${mib(row.memoryMB)}`;
const tags = (row) => html`<span class="labels">${row.tags.map((tag) => html`<span class="label">${tag}</span>`)}</span>`;

export function Templates({ query }) {
  const loaded = useLoad((signal) => page("/v2/templates", { nextToken: query.page }, signal), [query], 5);
  const columns = {
    Template: (row) => html`<a href=${href(path`/templates/${row.templateID}`)}>${row.templateID}</a>`,
    "Newest build": (row) => html`<${Badge} name=${row.buildStatus} />`,
    Tags: tags,
    Size: size,
    "#Builds": (row) => row.buildCount,
    Updated: (row) => html`<${Time} at=${row.updatedAt} />`,
    Sandboxes: (row) => html`<a href=${href("/sandboxes", { template: row.templateID })}>List</a>`,
  };
  function open(event) {
    event.preventDefault();
    go(path`/templates/${new FormData(event.currentTarget).get("name").trim()}`);
  }
  return html`
    <${Page} title="Templates">
      <form class="filters" onSubmit=${open}>
        <${Field} label="Name" name="name" placeholder="also of one that has no ready build yet" required wide />
        <button>Show its builds</button>
      </form>
      <${Loaded} state=${loaded} what="templates">
        ${({ rows, next }) => html`
          <${Table} label="Templates" rows=${rows} id="templateID" columns=${columns} empty=${html`No template has a ready build. Make one with <code>aenv build</code>.`} />
          <${Pager} route="/templates" query=${query} next=${next} />`}
      <//>
    <//>`;
}

export function Template({ names: [name, chosen], query }) {
  const base = path`/templates/${name}`;
  const loaded = useLoad((signal) => page(`${base}/builds`, { limit: 10, nextToken: query.page }, signal), [query], 3);
  const shown = chosen ?? loaded.data?.rows[0]?.buildID;
  const columns = {
    Build: ({ buildID: id }) => html`<a class="id" href=${href(base + path`/${id}`, query)} aria-current=${id === shown ? "true" : null}>${id}</a>`,
    Status: (row) => html`<${Badge} name=${row.status} />`,
    Tags: tags,
    Size: size,
    Begun: (row) => html`<${Time} at=${row.createdAt} />`,
    "#Took": (row) => row.finishedAt && duration(Date.parse(row.finishedAt) - Date.parse(row.createdAt)),
  };
  return html`
    <${Page} title="Template ${visible(name)}">
      <${Loaded} state=${loaded} what="builds">
        ${({ rows, next }) => html`
          <${Table} label="Builds" rows=${rows} id="buildID" columns=${columns} empty="It has no build with a tag, and none under a week old." />
          <${Pager} route=${base} query=${query} next=${next} />
          ${shown && html`<${BuildLog} key=${shown} route=${base + path`/builds/${shown}/status`} />`}`}
      <//>
    <//>`;
}

/** Each load fetches only the entries that are new. */
function BuildLog({ route }) {
  const known = useRef({ entries: [] });
  async function load(signal) {
    while (!known.current.isWhole) {
      const { entries } = known.current;
      const { logEntries, status, reason } = await get(route, { logsOffset: entries.length, limit: LOG_PAGE }, signal);
      const atEnd = logEntries.length < LOG_PAGE;
      known.current = { entries: [...entries, ...logEntries], reason, isWhole: atEnd && ["ready", "error"].includes(status) };
      if (atEnd) break;
    }
    return known.current;
  }
  const orNothing = (error) => {
    if (error.status !== 404) throw error;
    return { entries: [] };
  };
  const loaded = useLoad((signal) => load(signal).catch(orNothing), [route], known.current.isWhole ? 0 : 1);
  const text = (entries) => entries.map((it) => `${clock(it.timestamp)}  ${it.step.padEnd(8)}  ${output(it.message)}`).join("\n");
  return html`
    <h2 class="apart">Build log</h2>
    <${Loaded} state=${loaded} what="the build's log">
      ${({ entries, reason }) => html`
        ${reason && html`<p class="notice bad wraps">${reason.platformFault ? "The platform failed it" : "It failed"} at step ${reason.step}: ${output(reason.message)}</p>`}
        ${entries.length ? html`<pre class="card log">${text(entries)}</pre>` : html`<${Empty}>This build has no log. One is kept for a week.<//>`}`}
    <//>`;
}
