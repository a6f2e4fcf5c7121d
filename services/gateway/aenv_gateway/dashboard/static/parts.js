// The pieces that views are made of. Every value goes into the page as text.

import { h } from "preact";
import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
import { labelText, path } from "./api.js";
import { relative, visible, words } from "./format.js";
import { go, href } from "./hooks.js";
import htm from "./vendor/htm.js";

export const html = htm.bind(h);

const MOST_LABELS = 6;
const TONES = {
  good: ["running", "ready", "added"],
  calm: ["paused", "building", "waiting", "modified"],
  warn: ["draining", "out_of_memory", "guest_crashed", "delayed", "oom_kill", "thrashing"],
  bad: ["unhealthy", "error", "deleted", "node_lost", "node_fault", "start_failed"],
};

export function Page({ title, heading = title, actions, children }) {
  useEffect(() => {
    document.title = `${visible(title)} · aenv`;
  }, [title]);
  return html`
    <div class="page-head"><h1>${heading}</h1><div class="row">${actions}</div></div>
    ${children}`;
}

/** What `useLoad` gave: a notice while it loads or if it has failed, and otherwise `children(data)`. */
export function Loaded({ state: { data, error, reload }, what, children }) {
  const isLoaded = data !== undefined;
  return html`
    ${error && html`
      <div class="notice bad" role="alert">
        <span>Cannot ${isLoaded ? "refresh" : "load"} ${what}: ${visible(error.message)}</span>
        <button onClick=${reload}>Try again</button>
      </div>`}
    ${isLoaded ? children(data) : !error && html`<p class="empty loading" role="status">Loading ${what}…</p>`}`;
}

export const Empty = ({ children }) => html`<p class="empty">${children}</p>`;

export function Badge({ name, tone = Object.keys(TONES).find((it) => TONES[it].includes(name)) }) {
  return html`<span class="badge ${tone ?? ""}">${words(name)}</span>`;
}

export const State = ({ of }) => html`<${Badge} name=${of.endReason ?? of.state} />`;

export const Time = ({ at }) => html`<time datetime=${at} title=${new Date(at).toLocaleString()}>${relative(at)}</time>`;

export const SandboxLink = ({ id, tab = "" }) => html`<a class="id" href=${href(path`/sandboxes/${id}` + tab)}>${id}</a>`;

/** Each leads to all that have it. */
export function Labels({ of, route = "/sandboxes", most = MOST_LABELS }) {
  const texts = Object.entries(of).map((pair) => labelText(...pair)).sort();
  const link = (text) => html`<a class="label" href=${href(route, { labels: text })}>${visible(text.slice(0, 200))}</a>`;
  return html`<span class="labels">${texts.slice(0, most).map(link)}${texts.length > most && `+${texts.length - most}`}</span>`;
}

export function Meter({ used, of, text, label }) {
  return html`<span class="meter"><meter value=${used} max=${of || 1} aria-label=${label} />${text}</span>`;
}

/** `columns` has a function of the row under each heading. A heading that begins with `#` is of numbers. */
export function Table({ label, rows, id, columns, selection, empty }) {
  if (!rows.length) return html`<${Empty}>${empty}<//>`;
  const cells = Object.entries(columns).map(([head, cell]) => [head.replace("#", ""), head[0] === "#" ? "number" : "", cell]);
  const tick = (name, checked, toggle) =>
    html`<input type="checkbox" aria-label="Select ${name}" checked=${checked} onChange=${toggle} />`;
  return html`
    <div class="card scrolls">
      <table aria-label=${label}>
        <thead>
          <tr>
            ${selection && html`<th class="tick">${tick("all", selection.all, selection.toggleAll)}</th>`}
            ${cells.map(([head, kind]) => html`<th scope="col" class=${kind}>${head}</th>`)}
          </tr>
        </thead>
        <tbody>
          ${rows.map((row) => html`
            <tr key=${row[id]}>
              ${selection && html`<td class="tick">${tick(row[id], selection.has(row[id]), () => selection.toggle(row[id]))}</td>`}
              ${cells.map(([, kind, cell]) => html`<td class=${kind}>${cell(row)}</td>`)}
            </tr>`)}
        </tbody>
      </table>
    </div>`;
}

export function Pager({ route, query, next, first = "First page", more = "Next page" }) {
  return (query.page || next) && html`
    <nav class="row pager" aria-label="Pages">
      ${query.page && html`<a class="button" href=${href(route, { ...query, page: "" })}>${first}</a>`}
      ${next && html`<a class="button" href=${href(route, { ...query, page: next })}>${more}</a>`}
    </nav>`;
}

/** A form whose fields become the query of the address. */
export function Filters({ route, submit = "Search", children }) {
  function search(event) {
    event.preventDefault();
    go(route, Object.fromEntries(new FormData(event.currentTarget)));
  }
  return html`<form class="filters" role="search" onSubmit=${search}>${children}<button>${submit}</button></form>`;
}

/** It keeps what is typed until the address gives it another value. */
export function Field({ label, value = "", wide, ...rest }) {
  const [text, setText] = useState(value);
  useLayoutEffect(() => setText(value), [value]);
  return html`
    <label class=${wide ? "wide" : ""}>
      ${label}
      <input value=${text} onInput=${(event) => setText(event.target.value)} autocomplete="off" spellcheck=${false} ...${rest} />
    </label>`;
}

export function Choice({ label, options, value = "", onChange = (event) => event.target.form.requestSubmit(), ...rest }) {
  return html`
    <label>
      ${label}
      <select value=${value} onChange=${onChange} ...${rest}>
        ${options.map(([key, text]) => html`<option value=${key}>${text}</option>`)}
      </select>
    </label>`;
}

/** Unlike a disabled button, it keeps the focus while it cannot be used. */
export function Action({ disabled, onClick, children, ...rest }) {
  return html`
    <button type="button" aria-disabled=${Boolean(disabled)} onClick=${() => disabled || onClick()} ...${rest}>
      ${children}
    </button>`;
}

/** Asks first. What it then does is what it would have done when it asked, whatever has been refreshed since. */
export function Confirmed({ question, verb, disabled, onClick, children }) {
  const dialog = useRef();
  const [asked, setAsked] = useState(null);
  useLayoutEffect(() => dialog.current?.showModal(), [asked]);
  function answer(yes) {
    dialog.current.close();
    if (yes) asked.onClick();
  }
  return html`
    <${Action} class="danger" disabled=${disabled} onClick=${() => setAsked({ question, onClick })}>${children ?? verb}<//>
    ${asked && html`
      <dialog ref=${dialog} aria-label=${verb} onClose=${() => setAsked(null)}>
        <p>${visible(asked.question)}</p>
        <div class="row">
          <button type="button" onClick=${() => answer(false)}>Cancel</button>
          <button type="button" class="danger" onClick=${() => answer(true)}>${verb}</button>
        </div>
      </dialog>`}`;
}
