// A sandbox's commands and events in order, each with its place in the sandbox's time.

import { useState } from "preact/hooks";
import { page } from "../api.js";
import { clock, duration, output, visible } from "../format.js";
import { go, useLoad } from "../hooks.js";
import { Badge, Empty, html, Loaded, Pager, SandboxLink } from "../parts.js";

const PAGE = 200;

export function Timeline({ sandbox, events, base, query }) {
  const options = { order: "desc", limit: PAGE, inherited: query.inherited, nextToken: query.page };
  // A cluster that keeps no commands still has the events.
  const withoutCommands = (error) => {
    if (error.status !== 400 || query.page) throw error;
    return { rows: [], note: error.message };
  };
  const load = (signal) => page(`${base}/commands`, options, signal).catch(withoutCommands);
  const loaded = useLoad(load, [query], sandbox.state === "running" ? 2 : 10);
  const inherit = (event) => go(base, { inherited: event.target.checked && "true" });
  return html`
    ${sandbox.parentID && html`
      <label class="row apart"><input type="checkbox" checked=${Boolean(query.inherited)} onChange=${inherit} /> Include what its ancestors ran before the fork</label>`}
    <${Loaded} state=${loaded} what="the timeline">
      ${({ rows, next, note }) => html`
        <${Pager} route=${base} query=${query} next=${next} first="Newest" more="Earlier commands" />
        <${Steps} sandbox=${sandbox} commands=${rows} events=${events} isFirst=${!next} isLast=${!query.page} />
        ${!rows.length && html`<${Empty}>${note ?? "It has run no command."}<//>`}`}
    <//>`;
}

function Steps({ sandbox, commands, events, isFirst, isLast }) {
  const now = sandbox.state === "running" ? Date.now() : Date.parse(sandbox.endAt);
  const ran = commands.toReversed().map((command) => {
    const start = Date.parse(command.startedAt);
    return { command, key: command.startedAt, start, end: Math.max(start, command.endedAt ? Date.parse(command.endedAt) : now) };
  });
  const isOnPage = ({ start }) => (isFirst || start >= ran[0]?.start) && (isLast || start <= ran.at(-1)?.end);
  const told = events.toReversed().map((event) => ({ event, key: event.id, start: Date.parse(event.timestamp), end: Date.parse(event.timestamp) }));
  const steps = [...told.filter(isOnPage), ...ran].sort((one, other) => one.start - other.start);
  const first = steps[0]?.start;
  const span = Math.max(...steps.map((step) => step.end - first), 1);
  const bar = ({ start, end }, tone) => {
    const place = { left: `${(100 * (start - first)) / span}%`, width: `${(100 * (end - start)) / span}%` };
    return html`<span class="track" aria-hidden="true"><span class=${tone} style=${place} /></span>`;
  };
  return html`
    <ol class="card timeline" aria-label="Timeline">
      ${steps.map((step) => html`
        <li key=${step.key}>
          ${step.command ? html`<${Command} ...${step} bar=${bar} isOwn=${step.command.sandboxID === sandbox.sandboxID} />` : html`<${Happening} ...${step} bar=${bar} />`}
        </li>`)}
    </ol>`;
}

function Command({ command, start, end, bar, isOwn }) {
  const [open, setOpen] = useState(false);
  const { exitCode, endedAt } = command;
  const [name, tone] =
    !endedAt ? ["running", "calm"] : exitCode === null ? ["no exit code", ""] : exitCode < 0 ? ["signal", "bad"] : [`exit ${exitCode}`, exitCode ? "bad" : "good"];
  const stream = (title, text) => text && html`<h3>${title}</h3><pre>${output(text)}</pre>`;
  return html`
    <details onToggle=${(event) => setOpen(event.target.open)}>
      <summary class="step">
        <span class="quiet">${clock(start)}</span>
        <span><${Badge} name=${name} tone=${tone} /></span>
        <code class="clipped ${isOwn ? "" : "quiet"}">${visible(command.command.slice(0, 300))}</code>
        <span class="number quiet">${duration(end - start)}</span>
        ${bar({ start, end }, tone)}
      </summary>
      ${open && html`
        <div class="detail">
          <p class="quiet">
            ${visible(`As ${command.user} in ${command.cwd}`)}${command.terminal && ", on a terminal"}
            ${!isOwn && html`, in its ancestor <${SandboxLink} id=${command.sandboxID} />`}
            ${command.error && `: ${visible(command.error)}`}
          </p>
          <pre>${visible(command.command)}</pre>
          ${stream("Output", command.stdout)}${stream("Errors", command.stderr)}
          ${command.truncated && html`<p class="quiet">Only the end of its output is kept.</p>`}
        </div>`}
    </details>`;
}

function Happening({ event, start, end, bar }) {
  const name = event.eventData.reason ?? event.type.split(".").at(-1);
  return html`
    <div class="step">
      <span class="quiet">${clock(start)}</span>
      <span><${Badge} name=${name} tone=${event.platformFault ? "bad" : undefined} /></span>
      <span class="quiet wraps">${event.platformFault && "Platform fault: "}${visible(event.eventData.detail || `on ${event.eventData.node_id}`)}</span>
      <span />
      ${bar({ start, end }, event.platformFault ? "bad" : "")}
    </div>`;
}
