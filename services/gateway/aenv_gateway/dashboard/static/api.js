// The gateway's REST API, under the key that this tab has signed in with.

const KEY = "aenv.key";
// The gateway's root, also behind a proxy that adds a prefix.
export const ROOT = new URL("..", location.origin + location.pathname);
// A reply may come from a guest, which must not redirect us, ask for a password or fill the cache.
export const GUARDED = { redirect: "error", credentials: "omit", cache: "no-store" };

export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const savedKey = () => sessionStorage.getItem(KEY);

export function saveKey(key) {
  key ? sessionStorage.setItem(KEY, key) : sessionStorage.removeItem(KEY);
  dispatchEvent(new Event("keychange"));
}

/** A tag for paths, which makes each value one segment whatever it holds. */
export const path = (parts, ...values) => String.raw(parts, ...values.map(encodeURIComponent));

/** Gives the reply's body and the token of the next page. Empty values of the query are left out. */
export async function request(method, route, { query = {}, body, signal, key = savedKey() } = {}) {
  const url = new URL(`.${route}`, ROOT);
  url.search = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  let reply, text;
  try {
    const headers = { "X-API-Key": key };
    reply = await fetch(url, { ...GUARDED, method, headers, signal, body: body && JSON.stringify(body) });
    text = await reply.text();
  } catch (error) {
    throw signal?.aborted ? error : new ApiError(0, "the gateway does not answer");
  }
  if (reply.status === 401 && key === savedKey()) saveKey(null);
  if (!reply.ok) throw new ApiError(reply.status, messageIn(text) ?? `the gateway answered ${reply.status}`);
  return { body: text ? JSON.parse(text) : null, next: reply.headers.get("x-next-token") };
}

export const get = async (route, query, signal) => (await request("GET", route, { query, signal })).body;

export const send = async (method, route, body) => (await request(method, route, { body })).body;

/** One page, as `rows` and `next`. */
export async function page(route, query, signal) {
  const { body, next } = await request("GET", route, { query, signal });
  return { rows: body, next };
}

export function messageIn(text) {
  try {
    return JSON.parse(text).message;
  } catch {
    return undefined;
  }
}

/** From `job=x note="two words"`, as a person types it, to the value of the query `metadata`. */
export function metadataFilter(text) {
  const pairs = (text.match(/(?:"(?:[^"\\]|\\.)*"|\S)+/g) ?? []).map((word) => {
    const match = word.match(/^("(?:[^"\\]|\\.)*"|[^=]+)=(.*)$/);
    if (!match) throw new ApiError(400, `${word} is not a label: write key=value`);
    return match.slice(1).map((part) => encodeURIComponent(unquoted(part)));
  });
  if (new Set(pairs.map(([key]) => key)).size < pairs.length) {
    throw new ApiError(400, "a label's key is given twice, and nothing has two values for one");
  }
  return String(new URLSearchParams(pairs));
}

/** The reverse, for one pair. */
export const labelText = (...pair) => pair.map((it) => (/[\s"=]/.test(it) ? JSON.stringify(it) : it)).join("=");

function unquoted(part) {
  try {
    return part.startsWith('"') ? JSON.parse(part) : part;
  } catch {
    throw new ApiError(400, `${part} is not quoted rightly`);
  }
}

/** Acts on a few at a time, and fails at the end if any has. */
export async function each(items, act) {
  const waiting = [...items];
  const failures = [];
  const work = async () => {
    while (waiting.length) await act(waiting.shift()).catch((error) => failures.push(error));
  };
  await Promise.all([work(), work(), work(), work()]);
  if (failures.length) throw new Error(`${failures.length} of ${items.length} failed: ${failures[0].message}`);
}
