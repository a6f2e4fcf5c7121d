// The frame around every view: signing in, navigation, the theme, and what actions announce.

import { render } from "preact";
import { useEffect, useErrorBoundary, useLayoutEffect, useRef, useState } from "preact/hooks";
import { request, savedKey, saveKey } from "./api.js";
import { visible } from "./format.js";
import { useAddress, useWindowEvent } from "./hooks.js";
import { Choice, Empty, html, Page } from "./parts.js";
import { Nodes } from "./views/nodes.js";
import { Overview } from "./views/overview.js";
import { Sandbox } from "./views/sandbox.js";
import { Sandboxes } from "./views/sandboxes.js";
import { Snapshots } from "./views/snapshots.js";
import { Template, Templates } from "./views/templates.js";

// By the first part of the address: the title, the view of all, and the view of one.
const SECTIONS = new Map([
  ["", ["Overview", Overview]],
  ["sandboxes", ["Sandboxes", Sandboxes, Sandbox]],
  ["templates", ["Templates", Templates, Template]],
  ["snapshots", ["Snapshots", Snapshots]],
  ["nodes", ["Nodes", Nodes]],
]);
const THEME = "aenv.theme";
const ANNOUNCE_MS = 6000;
const prefersDark = matchMedia("(prefers-color-scheme: dark)");

function applyTheme() {
  document.documentElement.dataset.theme = localStorage.getItem(THEME) || (prefersDark.matches ? "dark" : "light");
  dispatchEvent(new Event("themechange"));
}

function Theme() {
  useWindowEvent("themechange");
  function choose(event) {
    localStorage.setItem(THEME, event.target.value);
    applyTheme();
  }
  const options = [["", "System"], ["light", "Light"], ["dark", "Dark"]];
  return html`<${Choice} label="Theme" options=${options} value=${localStorage.getItem(THEME) ?? ""} onChange=${choose} />`;
}

function SignIn() {
  const [problem, setProblem] = useState("");
  const input = useRef();
  useEffect(() => input.current.focus(), []);
  async function signIn(event) {
    event.preventDefault();
    const key = input.current.value.trim();
    try {
      if (!/^[ -~]{1,512}$/.test(key)) throw new Error("a key is one line of at most 512 ASCII characters");
      await request("GET", "/nodes", { key });
      saveKey(key);
    } catch (error) {
      setProblem(error.status === 401 ? "The cluster refuses this key." : `Cannot sign in: ${error.message}`);
    }
  }
  return html`
    <main class="sign-in">
      <form class="card" onSubmit=${signIn}>
        <${Page} title="Sign in" heading=${html`<img src="icon.svg" alt="" /> aenv`} />
        <label>API key <input ref=${input} type="password" autocomplete="current-password" required /></label>
        <p class="quiet"><code>aenv env</code> prints it as <code>E2B_API_KEY</code>. Only this tab keeps it.</p>
        ${problem && html`<p class="notice bad" role="alert">${problem}</p>`}
        <button class="primary">Sign in</button>
      </form>
    </main>`;
}

function Announcement() {
  const [news, setNews] = useState(null);
  useEffect(() => {
    const note = (event) => setNews(event.detail);
    addEventListener("announce", note);
    return () => removeEventListener("announce", note);
  }, []);
  useEffect(() => {
    const timer = news && !news.failed && setTimeout(setNews, ANNOUNCE_MS, null);
    return () => clearTimeout(timer);
  }, [news]);
  return html`
    <div class="announcement" role="status">
      ${news && html`
        <div class="notice ${news.failed ? "bad" : "good"}">
          <span>${visible(news.text)}</span><button onClick=${() => setNews(null)}>Dismiss</button>
        </div>`}
    </div>`;
}

function Content({ parts: [section = "", ...names], query }) {
  const [error] = useErrorBoundary((error) => console.error(error));
  const View = SECTIONS.get(section)?.[names.length ? 2 : 1];
  if (error) return html`<p class="notice bad" role="alert">This view has failed: ${visible(error.message)}</p>`;
  if (!View) return html`<${Page} title="No such page"><${Empty}>Go to the <a href="#/">overview</a>.<//><//>`;
  return html`<${View} names=${names} query=${query} />`;
}

function App() {
  useWindowEvent("keychange");
  const address = useAddress();
  const main = useRef();
  const subject = address.parts.slice(0, 2).join("/");
  // A link to another view has gone with the last one, so the keyboard carries on from the new view's top.
  useLayoutEffect(() => {
    main.current?.focus({ preventScroll: true });
    scrollTo(0, 0);
  }, [subject]);
  if (!savedKey()) return html`<${SignIn} />`;
  const link = ([name, [title]]) =>
    html`<a href="#/${name}" aria-current=${name === (address.parts[0] ?? "") ? "page" : null}>${title}</a>`;
  return html`
    <header>
      <button class="skip" onClick=${() => main.current.focus()}>Skip to the content</button>
      <span class="brand"><img src="icon.svg" alt="" />aenv</span>
      <nav class="tabs" aria-label="Sections">${[...SECTIONS].map(link)}</nav>
      <div class="row"><${Theme} /><button onClick=${() => saveKey(null)}>Sign out</button></div>
    </header>
    <main ref=${main} tabindex="-1"><${Content} key=${subject} ...${address} /></main>
    <${Announcement} />`;
}

prefersDark.addEventListener("change", applyTheme);
applyTheme();
render(html`<${App} />`, document.getElementById("app"));
