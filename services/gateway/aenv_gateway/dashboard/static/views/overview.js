// How the cluster has fared lately.

import { get } from "../api.js";
import { AMBER, BLUE, Chart, GREEN, GREY, PINK, RED, VIOLET } from "../chart.js";
import { bytes, count, duration, number, percent, sum, visible, words } from "../format.js";
import { go, href, useLoad } from "../hooks.js";
import { Choice, html, Labels, Loaded, Meter, Page, SandboxLink, Table } from "../parts.js";

const WINDOWS = [["60", "1 minute"], ["300", "5 minutes"], ["900", "15 minutes"], ["3600", "1 hour"]];
const CALLS = ["create", "fork", "pause", "resume", "rollback", "snapshot"];
const REASONS = { killed: BLUE, expired: GREY, out_of_memory: AMBER, guest_crashed: VIOLET, node_lost: RED, node_fault: PINK, start_failed: GREEN };

const endings = (period) => sum(Object.values(period.ended));

export function Overview({ query }) {
  const { seconds = "900", call = "create" } = query;
  const state = useLoad((signal) => get("/overview", { seconds }, signal), [seconds], 2);
  const choose = (name) => (event) => go("/", { ...query, [name]: event.target.value });
  const calls = html`<${Choice} label="Call" options=${CALLS.map((it) => [it, it])} value=${call} onChange=${choose("call")} />`;
  return html`
    <${Page} title="Overview" actions=${html`<${Choice} label="Last" options=${WINDOWS} value=${seconds} onChange=${choose("seconds")} />`}>
      <${Loaded} state=${state} what="the overview">
        ${(overview) => html`
          <${Figures} ...${overview} />
          <div class="charts">
            <${Charts} periods=${overview.periods} total=${overview.total} call=${call} calls=${calls} />
            <${Latencies} total=${overview.total} />
          </div>
          <h2 class="apart">Heaviest sandboxes</h2>
          <${Heaviest} rows=${overview.heaviest} />`}
      <//>
    <//>`;
}

function Figures({ nodes, total, startsPerSecond }) {
  const ready = nodes.filter((node) => node.status === "ready").length;
  const figure = (title, value, note, link, bad) => html`
    <a class="card figure" href=${link}>
      <span class="quiet">${title}</span><strong class=${bad ? "bad" : ""}>${value}</strong><span class="quiet">${note}</span>
    </a>`;
  const listed = (state) => href("/sandboxes", { state });
  const room = sum(nodes.map((node) => (node.status === "ready" ? node.capacity.sandboxes : 0)));
  return html`
    <div class="figures">
      ${figure("Running", number(total.running), `of ${number(room)} that fit`, listed("running"))}
      ${figure("Paused", number(total.paused), "until they resume or expire", listed("paused"))}
      ${figure("Starts a second", number(startsPerSecond, 1), `${number(total.started)} in all`, listed(""))}
      ${figure("Platform faults", percent(total.faulted, endings(total)), `${number(total.faulted)} of ${number(endings(total))} that ended`, listed("ended"), total.faulted)}
      ${figure("Nodes ready", number(ready), `of ${count(nodes.length, "node")}`, href("/nodes"), ready < nodes.length || !ready)}
    </div>`;
}

function Charts({ periods, total, call, calls }) {
  const times = periods.map((period) => Date.parse(period.start) / 1000);
  const line = (label, colour, value) => ({ label, colour, values: periods.map(value) });
  // The last period has only begun, so its rates would look too low.
  const rate = (label, colour, value) => line(label, colour, (it, index) => (index < periods.length - 1 ? value(it) / it.seconds : null));
  const quantile = (name, colour) => line(name, colour, (period) => period.latencies[call]?.[name] ?? null);
  const reasons = Object.keys(REASONS).filter((reason) => reason === "killed" || total.ended[reason]);
  const share = line("of those that ended", RED, (period) => (endings(period) ? (100 * period.faulted) / endings(period) : null));
  return html`
    <${Chart} title="Sandboxes" times=${times} whole series=${[line("running", GREEN, (it) => it.running), line("paused", BLUE, (it) => it.paused)]} />
    <${Chart} title="Starts a second" times=${times} series=${[rate("creates and forks", GREEN, (it) => it.started)]} />
    <${Chart} title="Endings a second" times=${times} series=${reasons.map((reason) => rate(words(reason), REASONS[reason], (it) => it.ended[reason] ?? 0))} />
    <${Chart} title="Platform faults" times=${times} series=${[share]} least=${5} format=${(value) => percent(value, 100)} />
    <${Chart} title="Latency" times=${times} series=${[quantile("p50", BLUE), quantile("p99", AMBER)]} least=${10} format=${duration} control=${calls} />`;
}

function Latencies({ total }) {
  const columns = {
    Call: (row) => row.call,
    "#Count": (row) => number(row.count),
    ...Object.fromEntries(["p50", "p95", "p99"].map((name) => [`#${name}`, (row) => duration(row[name])])),
  };
  const rows = Object.entries(total.latencies).map(([call, latency]) => ({ call, ...latency }));
  return html`<${Table} label="Latencies" rows=${rows} id="call" columns=${columns} empty="No calls in this time." />`;
}

function Heaviest({ rows }) {
  const columns = {
    Sandbox: (row) => html`<${SandboxLink} id=${row.sandboxID} tab="/usage" />`,
    Memory: ({ metric }) => html`<${Meter} label="Memory" used=${metric.memUsed} of=${metric.memTotal} text=${bytes(metric.memUsed)} />`,
    CPU: ({ metric }) => html`<${Meter} label="CPU" used=${metric.cpuUsedPct} of=${100} text="${number(metric.cpuUsedPct)}% of ${metric.cpuCount}" />`,
    Template: (row) => visible(row.template),
    Node: (row) => row.nodeID,
    Labels: (row) => html`<${Labels} of=${row.metadata} />`,
  };
  return html`<${Table} label="Heaviest sandboxes" rows=${rows} id="sandboxID" columns=${columns} empty="No running sandbox has been measured yet." />`;
}
