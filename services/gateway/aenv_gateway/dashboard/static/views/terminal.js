// A shell in the sandbox. The guest gets only its own token, and its replies only ever reach the emulator.

import { useEffect, useRef, useState } from "preact/hooks";
import { GUARDED, messageIn, ROOT, send } from "../api.js";
import { visible } from "../format.js";
import { Empty, html } from "../parts.js";

const ENVD_PORT = "49983";
const HEAD_BYTES = 5;
const MAX_FRAME_BYTES = 1 << 20;
const INPUT_BYTES = 16 << 10;
// How far ahead the sandbox's deadline is kept while the shell is open.
const HOLD_SECONDS = 300;
const encoder = new TextEncoder();

export function Terminal({ sandbox, base }) {
  const [session, setSession] = useState({});
  const place = useRef();
  const button = useRef();
  useEffect(() => {
    if (!session.number) return undefined;
    const stop = new AbortController();
    const finish = (outcome) => {
      if (stop.signal.aborted) return;
      setSession({ ...session, outcome });
      button.current.focus();
    };
    const leave = () => button.current.focus();
    shell(base, place.current, leave, stop.signal).then(finish, (error) => finish(`The shell broke off: ${error.message}`));
    return () => stop.abort();
  }, [session.number]);
  if (sandbox.state === "ended" && !session.number) return html`<${Empty}>It has ended, so it has no shell.<//>`;
  const isOpen = session.number && !session.outcome;
  const hint = isOpen
    ? "Ctrl+] moves the keyboard out of the terminal."
    : `A shell joins the sandbox's trajectory, and can change its result.${sandbox.state === "paused" ? " It also resumes the sandbox." : ""}`;
  return html`
    <div class="row apart">
      <button ref=${button} class="primary" onClick=${() => setSession(isOpen ? {} : { number: Date.now() })}>
        ${isOpen ? "Close the shell" : "Open a shell"}
      </button>
      <span class="quiet wraps" role="status">${visible(session.outcome ?? hint)}</span>
    </div>
    <div class="shell" hidden=${!session.number}><div ref=${place} /></div>`;
}

/** Runs until the shell ends or `signal` aborts, and says how it ended. */
async function shell(base, place, leave, signal) {
  const [{ Terminal: Emulator }, { FitAddon }, sandbox] = await Promise.all([
    import("../vendor/xterm.js"),
    import("../vendor/xterm-fit.js"),
    send("POST", `/v2${base}/connect`, { timeout: HOLD_SECONDS }),
  ]);
  signal.throwIfAborted();
  const envd = (method, type, body, options) => {
    const routing = { "E2b-Sandbox-Id": sandbox.sandboxID, "E2b-Sandbox-Port": ENVD_PORT };
    const headers = { ...routing, "X-Access-Token": sandbox.envdAccessToken ?? "", "Content-Type": type };
    return fetch(new URL(`process.Process/${method}`, ROOT), { ...GUARDED, method: "POST", headers, body, ...options });
  };
  let pid;
  const tell = async (method, fields, options) => {
    const reply = await envd(method, "application/json", JSON.stringify({ process: { pid }, ...fields }), options);
    await reply.body?.cancel();
  };

  // A link that the guest prints does nothing.
  const options = { fontFamily: getComputedStyle(place).fontFamily, fontSize: 13, linkHandler: { activate() {} } };
  const [emulator, fit] = [new Emulator({ ...options, theme: { background: "#0d1117" } }), new FitAddon()];
  emulator.loadAddon(fit);
  emulator.open(place);
  fit.fit();
  emulator.focus();
  emulator.attachCustomKeyEventHandler((event) => !(event.ctrlKey && event.key === "]") || Boolean(leave()));
  const size = () => ({ size: { cols: emulator.cols, rows: emulator.rows } });

  // One request at a time, so that keys arrive in order.
  let unsent = "";
  let sending = false;
  async function flush() {
    if (sending || !pid) return;
    for (sending = true; unsent && pid; ) {
      const piece = unsent.slice(0, INPUT_BYTES);
      unsent = unsent.slice(INPUT_BYTES);
      await tell("SendInput", { input: { pty: btoa(piece) } }, { signal }).catch(() => {});
    }
    sending = false;
  }
  const type = (bytes) => {
    unsent += bytes;
    flush();
  };
  emulator.onData((text) => type(Array.from(encoder.encode(text), (byte) => String.fromCharCode(byte)).join("")));
  emulator.onBinary(type);
  emulator.onResize(() => pid && tell("Update", { pty: size() }, { signal }).catch(() => {}));

  const resizing = new ResizeObserver(() => fit.fit());
  resizing.observe(place);
  const hold = () => send("POST", `${base}/refreshes`, { duration: HOLD_SECONDS }).catch(() => {});
  const holding = setInterval(hold, (1000 * HOLD_SECONDS) / 4);
  const hangUp = () => pid && tell("SendSignal", { signal: "SIGNAL_SIGKILL" }, { keepalive: true }).catch(() => {});
  addEventListener("pagehide", hangUp, { signal });
  signal.addEventListener("abort", () => {
    hangUp();
    resizing.disconnect();
    emulator.dispose();
  });

  try {
    const process = { cmd: "/bin/bash", args: ["-i", "-l"], envs: { TERM: "xterm-256color", LANG: "C.UTF-8" } };
    const reply = await envd("Start", "application/connect+json", framed({ process, pty: size() }), { signal });
    for await (const { event, error } of messages(reply)) {
      if (error) throw new Error(String(error.message).slice(0, 500));
      if (event?.start) {
        pid = Number(event.start.pid);
        flush();
      } else if (event?.data?.pty) {
        const bytes = Uint8Array.from(atob(event.data.pty), (character) => character.charCodeAt(0));
        await new Promise((done) => emulator.write(bytes, done));
      } else if (event?.end) {
        pid = undefined;
        return `The shell has ended: ${String(event.end.status).slice(0, 200)}.`;
      }
    }
    throw new Error("the connection closed");
  } finally {
    clearInterval(holding);
  }
}

function framed(message) {
  const payload = encoder.encode(JSON.stringify(message));
  const frame = new Uint8Array(HEAD_BYTES + payload.length);
  new DataView(frame.buffer).setUint32(1, payload.length);
  frame.set(payload, HEAD_BYTES);
  return frame;
}

/** Those of a stream in the Connect protocol. */
async function* messages(reply) {
  const reader = reply.body.getReader();
  let held = new Uint8Array();
  for (let { value } = await reader.read(); value; { value } = await reader.read()) {
    if (!reply.ok) throw new Error(String(messageIn(new TextDecoder().decode(value)) ?? reply.status).slice(0, 500));
    const joined = new Uint8Array(held.length + value.length);
    joined.set(held);
    joined.set(value, held.length);
    held = joined;
    while (held.length >= HEAD_BYTES) {
      const end = HEAD_BYTES + new DataView(held.buffer, held.byteOffset).getUint32(1);
      if (end > MAX_FRAME_BYTES) throw new Error("the sandbox sent a message of over 1 MiB");
      if (held.length < end) break;
      yield JSON.parse(new TextDecoder().decode(held.subarray(HEAD_BYTES, end)));
      held = held.subarray(end);
    }
  }
}
