// The tree of forks around a sandbox. A branch is loaded when it is opened, so a tree may have any size.

import { useState } from "preact/hooks";
import { get, page } from "../api.js";
import { useLoad } from "../hooks.js";
import { html, Labels, Loaded, SandboxLink, State } from "../parts.js";

const EVERY_STATE = "running,paused,ended";
const MOST_ANCESTORS = 20;

/** From the oldest that is still known, down to the parent. */
async function ancestorsOf({ parentID }, signal) {
  const found = [];
  while (parentID && found.length < MOST_ANCESTORS) {
    const [parent] = await get("/v2/sandboxes", { sandboxID: parentID, state: EVERY_STATE }, signal);
    if (parent) found.unshift(parent);
    parentID = parent?.parentID;
  }
  return found;
}

export function Forks({ sandbox }) {
  const loaded = useLoad((signal) => ancestorsOf(sandbox, signal), [sandbox.sandboxID]);
  const tree = (line) => html`
    <div class="card tree">
      ${line[0].parentID && html`<p class="quiet">Forked from <${SandboxLink} id=${line[0].parentID} tab="/forks" /></p>`}
      <ul aria-label="Fork tree"><${Branch} sandbox=${line[0]} line=${line} /></ul>
    </div>`;
  return html`<${Loaded} state=${loaded} what="the fork tree">${(ancestors) => tree([...ancestors, sandbox])}<//>`;
}

function Branch({ sandbox, line, inherited = {} }) {
  const id = sandbox.sandboxID;
  const depth = line.findIndex((it) => it.sandboxID === id);
  const [open, setOpen] = useState(depth >= 0);
  const isSubject = depth === line.length - 1;
  const own = Object.fromEntries(Object.entries(sandbox.metadata).filter(([key, value]) => inherited[key] !== value));
  return html`
    <li>
      <div class="row ${isSubject ? "subject" : ""}">
        <button class="toggle" aria-expanded=${open} aria-label="Forks of ${id}" onClick=${() => setOpen(!open)}>${open ? "−" : "+"}</button>
        <${SandboxLink} id=${id} tab="/forks" /> <${State} of=${sandbox} /> <${Labels} of=${own} />
      </div>
      ${open && html`<ul><${Children} parent=${sandbox} line=${line} towards=${depth >= 0 && line[depth + 1]} isLive=${isSubject} /></ul>`}
    </li>`;
}

/** One page of them, and `towards`, the one that leads to the sandbox on show, if no page has reached it yet. */
function Children({ parent, line, towards, isLive, token }) {
  const query = { parentID: parent.sandboxID, state: EVERY_STATE, order: "asc", nextToken: token };
  const loaded = useLoad((signal) => page("/v2/sandboxes", query, signal), [query], isLive ? 2 : 15);
  const [more, setMore] = useState(false);
  const branch = (it) => html`<${Branch} key=${it.sandboxID} sandbox=${it} line=${line} inherited=${parent.metadata} />`;
  function list({ rows, next }) {
    const ahead = towards && !rows.some((it) => it.sandboxID === towards.sandboxID) && towards;
    return html`
      ${rows.map(branch)}
      ${!rows.length && !token && html`<li class="quiet">No forks</li>`}
      ${next && (more
        ? html`<${Children} parent=${parent} line=${line} towards=${ahead} token=${next} />`
        : html`<li><button onClick=${() => setMore(true)}>More forks</button></li>${ahead && branch(ahead)}`)}`;
  }
  return html`<${Loaded} state=${loaded} what="forks">${list}<//>`;
}
